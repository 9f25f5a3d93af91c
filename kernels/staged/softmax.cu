// The staged engine's softmax over [batch, head, entry] values, and its backward. A warp takes one row, of any length.
//
// Compile with REAL (float or double), LANES (threads per row) and HAS_MASKS.
#include "common/masks.cuh"
#include "common/softmax_state.cuh"

using Real = REAL;
constexpr int kLanes = LANES;  // short rows share a warp
static_assert(kLanes >= 1 && kWarpSize % kLanes == 0, "subwarps must fill a warp exactly");
constexpr int kThreads = 128;

struct Rows {
  const int* offset;   // [pattern batch, pattern head, rows + 1]
  const int* columns;  // [pattern batch, pattern head, entries]
  alignas(8) int batches;
  alignas(8) int heads;
  alignas(8) int rows;
  alignas(8) int entries;
  alignas(8) int pattern_batches;
  alignas(8) int pattern_heads;
  double scale;
};

// The calling thread's row. Threads past the last row get an empty one, so that whole warps reach the reductions.
struct Row {
  int batch = 0, head = 0, index = 0;
  int begin = 0, end = 0;        // this lane's first entry, and the end of the row
  i64 first_value = 0;           // where the head starts in a [batch, head, entry] tensor
  const int* columns = nullptr;  // the head's
  i64 id;                        // the row's place in a [batch, head, row] tensor
  bool exists;

  __device__ explicit Row(const Rows& all) {
    id = (i64(blockIdx.x) * kThreads + threadIdx.x) / kLanes;
    exists = id < i64(all.batches) * all.heads * all.rows;
    if (!exists) return;
    const int slice = int(id) / all.rows;
    batch = slice / all.heads, head = slice % all.heads, index = int(id) % all.rows;
    const i64 pattern = batch % all.pattern_batches * all.pattern_heads + head / (all.heads / all.pattern_heads);
    const int* offset = all.offset + pattern * (all.rows + 1) + index;
    begin = offset[0] + threadIdx.x % kLanes, end = offset[1];
    first_value = i64(slice) * all.entries;
    columns = all.columns + pattern * all.entries;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    softmax_forward(Real* __restrict__ weights, Real* __restrict__ lse, const Real* __restrict__ values,
                    const __grid_constant__ Rows rows, const __grid_constant__ Masks masks) {
  const Row row(rows);
  weights += row.first_value, values += row.first_value;
  const auto score_of = [&](int entry) {
    const bool kept = !HAS_MASKS || masks.keeps(row.batch, row.head, row.index, row.columns[entry]);
    return masked_score<Real>(values[entry], rows.scale, 0, kept && values[entry] != -infinity());
  };

  SoftmaxState<Real> state;
  for (int entry = row.begin; entry < row.end; entry += kLanes) {
    const Real score = score_of(entry);
    state.raise(score);
    state.total += state.weight(score);
  }
  state.raise(lane_max<kLanes>(state.peak));
  state.total = lane_sum<kLanes>(state.total);

  const Real normaliser = state.normaliser();
  for (int entry = row.begin; entry < row.end; entry += kLanes) {
    const Real score = score_of(entry);
    weights[entry] = score == -infinity() ? 0 : state.weight(score) * normaliser;
  }
  if (row.exists && threadIdx.x % kLanes == 0) lse[row.id] = state.peak + log(state.total);
}

// An entry of weight 0 is hidden: its incoming gradient may be NaN and is never used. `grad_lse` may be null.
extern "C" __global__ void __launch_bounds__(kThreads)
    softmax_backward(Real* __restrict__ grad_values, const Real* __restrict__ weights,
                     const Real* __restrict__ grad_weights, const Real* __restrict__ grad_lse,
                     const __grid_constant__ Rows rows) {
  const Row row(rows);
  grad_values += row.first_value, weights += row.first_value, grad_weights += row.first_value;

  Real delta = 0;
  for (int entry = row.begin; entry < row.end; entry += kLanes) {
    const Real weight = weights[entry], grad = grad_weights[entry];
    if (weight != 0) delta += weight * grad;
  }
  delta = lane_sum<kLanes>(delta);
  if (grad_lse && row.exists) delta -= grad_lse[row.id];

  for (int entry = row.begin; entry < row.end; entry += kLanes) {
    const Real weight = weights[entry], grad = grad_weights[entry];
    grad_values[entry] = weight == 0 ? 0 : weight * (grad - delta) * Real(rows.scale);
  }
}
