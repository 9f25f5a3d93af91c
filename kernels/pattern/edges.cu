// Sorts a short list of edges into CSR, in one launch of one block: a stable radix sort of their cells.
#include "common/scan.cuh"
#include "pattern/report.cuh"

constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize;
constexpr int kDigitBits = 8, kBins = 1 << kDigitBits;
constexpr int kCountsPerThread = kWarps * kBins / kThreads;

// An edge on its way. Its cell is target * keys + source, or rows * keys for padding.
struct alignas(8) Edge {
  u32 cell, place;
};

struct EdgeList {
  const i64* ends;  // [2, count]: the sources, and the targets
  i64 end_stride, edge_stride;
  alignas(8) int count;
  alignas(8) int slots;  // after the edges come loops for the first nodes
  alignas(8) u32 rows;
  alignas(8) u32 keys;
  alignas(8) bool drops_loops;

  __device__ u32 padding() const { return rows * keys; }

  __device__ u64 source(int place) const { return ends[place * edge_stride]; }
  __device__ u64 target(int place) const { return ends[place * edge_stride + end_stride]; }
  __device__ bool is_stray(int place) const { return source(place) >= keys || target(place) >= rows; }

  __device__ u32 cell(int place) const {
    if (place >= count) return (place - count) * (keys + 1);
    const bool is_padding = is_stray(place) || (drops_loops && source(place) == target(place));
    return is_padding ? padding() : target(place) * keys + source(place);
  }
};

struct Survey {
  Report report;  // whose faults are edges that stray
  int longest_column;
};

// From each warp's count of each digit to the place of its first such edge.
__device__ inline void find_places(int (&counts)[kWarps][kBins]) {
  const int bin = threadIdx.x * kCountsPerThread / kWarps, first = threadIdx.x * kCountsPerThread % kWarps;
  int own = 0, total = 0;
  __syncthreads();
  for (int warp = first; warp < first + kCountsPerThread; warp++) own += counts[warp][bin];
  int place = exclusive_scan<kThreads>(own, total);
  for (int warp = first; warp < first + kCountsPerThread; warp++) {
    const int count = counts[warp][bin];
    counts[warp][bin] = place, place += count;
  }
  __syncthreads();
}

// Each warp moves a stretch of the edges.
__device__ inline void sort_by_digit(const Edge* from, Edge* to, int slots, int shift) {
  __shared__ int counts[kWarps][kBins];
  const int warp = threadIdx.x / kWarpSize, stretch = ceil_div(slots, kThreads) * kWarpSize;
  const int begin = warp * stretch, end = min(begin + stretch, slots);
  for (int bin = lane_in_warp(); bin < kBins; bin += kWarpSize) counts[warp][bin] = 0;
  __syncthreads();
  for (int i = begin + lane_in_warp(); i < end; i += kWarpSize)
    atomicAdd(&counts[warp][(from[i].cell >> shift) % kBins], 1);
  find_places(counts);
  for (int i = begin + lane_in_warp(); i - lane_in_warp() < end; i += kWarpSize) {
    const Edge edge = from[min(i, end - 1)];
    const int place = rank_in_warp<kDigitBits>(counts[warp], (edge.cell >> shift) % kBins, i < end);
    if (i < end) to[place] = edge;
  }
}

// Of the sorted edges. `degrees` is room for a count of each key.
__device__ inline Survey survey_of(const EdgeList& list, const int* offset, const int* columns, int* degrees) {
  __shared__ int longest_column;
  if (threadIdx.x == 0) longest_column = 0;
  for (int key = threadIdx.x; key < list.keys; key += kThreads) degrees[key] = 0;
  __syncthreads();
  const int entries = offset[list.rows];
  Survey own = {{0, threadIdx.x == 0 ? entries : 0, 0}, 0};
  for (int place = threadIdx.x; place < list.count; place += kThreads) own.report.faults |= list.is_stray(place);
  for (int row = threadIdx.x; row < list.rows; row += kThreads)
    own.report.longest_row = max(own.report.longest_row, offset[row + 1] - offset[row]);
  for (int slot = threadIdx.x; slot < entries; slot += kThreads)
    own.longest_column = max(own.longest_column, atomicAdd(degrees + columns[slot], 1) + 1);
  atomicMax(&longest_column, own.longest_column);
  const Report report = own.report.of_block();  // with a barrier
  return {report, longest_column};
}

// `room` holds every slot twice, or else a count of each key. `places` is `order` with -1 for padding. It may be null,
// and so may `survey`.
extern "C" __global__ void __launch_bounds__(kThreads)
    sort_edges(const __grid_constant__ EdgeList list, Edge* room, int* offset, int* columns, int* places, i64* order,
               Survey* survey) {
  Edge *edges = room, *spare = room + list.slots;
  for (u32 place = threadIdx.x; place < list.slots; place += kThreads) edges[place] = {list.cell(place), place};
  for (int shift = 0; u64(list.padding()) >> shift; shift += kDigitBits) {
    sort_by_digit(edges, spare, list.slots, shift);
    Edge* const sorted = spare;
    spare = edges, edges = sorted;
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot <= list.slots; slot += kThreads) {
    const Edge edge = slot < list.slots ? edges[slot] : Edge{list.padding()};
    const u32 last_row = edge.cell / list.keys;
    for (u32 row = slot ? edges[slot - 1].cell / list.keys + 1 : 0; row <= last_row; row++) offset[row] = slot;
    if (slot == list.slots) break;
    columns[slot] = edge.cell % list.keys, order[slot] = edge.place;
    if (places) places[slot] = last_row < list.rows ? int(edge.place) : -1;
  }
  if (!survey) return;
  __syncthreads();
  const Survey found = survey_of(list, offset, columns, reinterpret_cast<int*>(room));
  if (threadIdx.x == 0) *survey = found;
}
