// The skeleton of the tile kernels: what a block keeps in shared memory, and how it passes between threads.
//
// A block stays on its multiprocessor and runs kPipelines independent pipelines. A pipeline's producer warps draw tasks
// (a window of lines for one batch-head), copy the window's own lines into a "held" buffer, and stream its tiles
// through a ring of stages, by TMA or cp.async. Its kBands consumer warpgroups each take one band of the window, 64
// rows high, and share the stream. Full and empty mbarriers guard every buffer.
//
//   pass      held                   streamed
//   forward   query                  key, value
//   query     query, grad_out        out (once for each band), then key, value
//   key       key, value             query, grad_out (for each head of the unit)
//
// Compile with PASS, FORMAT, PIPELINES, BANDS, HELD_STAGES, SCATTER, POSITIONS_FROM_RUNS and PACK: the heads that
// become rows of one band, or in the key pass columns of one tile.
#pragma once
#include "common/merge.cuh"
#include "common/runs.cuh"
#include "plan/marks.cuh"
#include "tile/sm90/matrix.cuh"

constexpr int kPipelines = PIPELINES, kBands = BANDS, kHeldStages = HELD_STAGES;
constexpr bool kIsQueryPass = PASS == QUERY_PASS, kIsKeyPass = PASS == KEY_PASS, kScatter = SCATTER;
constexpr int kPack = kIsKeyPass ? 1 : PACK, kColumnPack = kIsKeyPass ? PACK : 1, kListedRows = kTileSize / kColumnPack;

enum Format { CondensedPlan, MarkedPlan, ListedPlan };
constexpr bool kIsCondensed = FORMAT == CondensedPlan, kIsMarked = FORMAT == MarkedPlan,
               kIsListed = FORMAT == ListedPlan;
constexpr bool kPositionsFromRuns = POSITIONS_FROM_RUNS;
static_assert(kIsListed == (kIsKeyPass && kScatter),
              "only a listed plan packs the columns that a key pass scatters to");
static_assert(!kIsListed || !kNeedsPositions, "a listed plan does not lead to its entries");

constexpr int kConsumers = kPipelines * kBands;
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
constexpr int kProducerWarps = 4 / kPipelines;  // per pipeline
constexpr int kProducerThreads = kProducerWarps * kWarpSize;
static_assert(kConsumers >= 2 && kConsumers <= 4, "register budgets exist for two to four consumers");
constexpr int kProducerRegisters = kConsumers == 2 ? 56 : 32;
constexpr int kConsumerRegisters = kConsumers == 2 ? 224 : kConsumers == 3 ? 160 : 112;

// Named barriers: one for each consumer, one for each band's turn, and one for each pipeline's producer warps.
constexpr int kFirstConsumerBarrier = 1, kFirstTurnBarrier = 5, kFirstProducerBarrier = 8;

constexpr int kBandLines = kTileSize / kPack;  // lines of the pattern in a band
constexpr int kWindowLines = kBands * kBandLines;
static_assert(kBandLines * kPack == kTileSize, "packed heads must fill a band's rows exactly");
static_assert(kBandLines >= 2, "a band's bits are copied 16 bytes at a time");

constexpr int kWidestDim = kKeyDim > kValueDim ? kKeyDim : kValueDim;
static_assert(sizeof(Element) == 2, "the products are of 16-bit values");
static_assert(kWidestDim <= 128, "wider lines fit neither the consumers' registers nor two stages");
static_assert(!kHasEdgeKey && !kHasEdgeValue, "a product of tiles has no place for a term of each entry");
constexpr int kWidth = kWidestDim <= 32 ? 32 : kWidestDim <= 64 ? 64 : 128;  // narrower lines are filled with zeros
constexpr int kSums = kWidth / 2;
constexpr bool kIsTall = kBands > 1;
constexpr bool kNeedsColumns = kHasMasks || kScatter;
constexpr bool kDescribesTiles = !kIsCondensed || kPositionsFromRuns;  // in the producer, not the plan
using Lines = Matrix<kWidth>;

// engines/fused/tile/plan.py describes the formats.
struct TilePlan {
  TensorMap streamed[2];  // present if `has_maps`
  alignas(8) bool has_maps;
  const Piece* pieces;  // a segment is a window, and the range is of tiles
  alignas(8) u32 piece_count;
  alignas(8) u32 windows_per_pattern;
  alignas(8) u32 task_count;
  alignas(8) u32 first_tail_task;  // in a plan without splits, the pieces from here on are cut as they are drawn,
  alignas(8) u32 tail_splits;      // into this many tasks each, so that the last round keeps every pipeline busy
  alignas(8) u32 split_count;      // for each batch-head
  SplitBuffers splits;             // [batch-head, split, row of the window], with a counter for each warp's rows
  u32* tasks_drawn;                // 0, before and after
  Schedule schedule;

  // A condensed plan. A listed one has only `columns`, [tile, kListedRows].
  const u64* bits;             // [tile, kWindowLines]
  const int* lines;            // [window, kWindowLines]; -1 is padding
  const int* columns;          // [tile, 64]
  const int* first_positions;  // [tile, kWindowLines]: where each word's entries start in `positions`
  const int* positions;        // each entry's place in its head's CSR columns; present if needed

  // A compact pattern, and its marked plan.
  Runs runs;
  MarkedTiles marked;
  alignas(8) u32 kept_bits;  // `bits` has so many tiles' by their number; the producer finds any others' from the runs
};

struct alignas(16) Task {
  Piece piece;  // kNoSegment ends the kernel
  int batch, unit;
  u32 batch_head;
  int repeats;  // how often the tiles are streamed: once for each head in the key pass
  int lines[kWindowLines];
};

// What travels with a stage's two matrices.
struct alignas(16) StageMetadata {
  u64 bits[kWindowLines];
#if PASS == KEY_PASS
  float lse2[kTileSize], delta[kTileSize];
  int columns[kNeedsColumns ? kTileSize : 1];
#elif PASS == QUERY_PASS
  union {
    float stats[2][kTileSize];  // with a band's output: its peaks, then its log totals
    int columns[kTileSize];
  };
#else
  int columns[kNeedsColumns ? kTileSize : 1];
#endif
#if POSITIONS_FROM_RUNS
  // For each row and its 64 keys, where their entries begin. In the key pass a row is a column, once for each band.
  alignas(16) u32 first_positions[kWindowLines];
  u64 row_bits[kIsKeyPass ? kWindowLines : 1];
#endif
};

template <int kSlots>
struct Ring {
  Mbarrier full[kSlots], empty[kSlots];
};

// One side's place in a ring. As one number it stays in a uniform register, where a parity by itself would not.
template <int kSlots>
struct Cursor {
  u32 state = 0;

  __device__ u32 slot() const { return state / 2; }
  __device__ u32 parity() const { return state % 2; }
  __device__ void advance() { state = slot() == kSlots - 1 ? parity() ^ 1 : state + 2; }
};

constexpr int kHeldMatrices = PASS == FORWARD_PASS ? 1 : 2;
// A task is written before its held lines, and read after they are given up.
constexpr int kTaskSlots = kHeldStages + 2;

// Where consumers rearrange what they have computed.
union Workspace {
  EpilogueBuffer<kWidth> epilogues[kBands][4];  // for each warp
#if SCATTER
  Matrix<kTileSize> transposed[kIsKeyPass ? 1 : 2];  // a tile's score gradients, then its weights
#endif
};

constexpr int kFixedBytes = kHeldStages * (kBands * kHeldMatrices * sizeof(Lines) + sizeof(Ring<1>)) +
                            sizeof(Workspace) + kTaskSlots * sizeof(Task) + 16;
constexpr int kStageBytes = 2 * sizeof(Lines) + sizeof(StageMetadata) + sizeof(Ring<1>);
constexpr int kStages = (kSharedMemoryBytes / kPipelines - kFixedBytes) / kStageBytes;
static_assert(kStages >= 2, "copies overlap products only if two stages fit");
static_assert(!kScatter || kBands == 1, "a pipeline has room to transpose one band's weights");

struct PipelineMatrices {
  Lines held[kHeldStages][kBands][kHeldMatrices];
  Lines streamed[kStages][2];
  Workspace workspace;
};

struct PipelineState {
  Task tasks[kTaskSlots];
  StageMetadata stages[kStages];
  Ring<kHeldStages> held_ring;
  Ring<kStages> stage_ring;
  u32 drawn[2];  // passes a task number between producer warps

  __device__ void initialise() {
    // A producer thread arrives after its copies, a warp after any ordinary stores, and a task's writer once more.
    for (int i = 0; i < kHeldStages; i++) {
      held_ring.full[i].initialise(kProducerThreads + !kIsCondensed * kProducerWarps + 1);
      held_ring.empty[i].initialise(kWarpgroupSize * kBands);
    }
    for (int i = 0; i < kStages; i++) {
      stage_ring.full[i].initialise(kProducerThreads + kDescribesTiles * kProducerWarps);
      stage_ring.empty[i].initialise(kWarpgroupSize * kBands);
    }
  }
};

constexpr int kMatrixBytes = kPipelines * sizeof(PipelineMatrices);
static_assert(kMatrixBytes + kPipelines * sizeof(PipelineState) <= kSharedMemoryBytes, "kStages must fit");

__device__ inline PipelineMatrices& matrices_of(int pipeline) {
  return reinterpret_cast<PipelineMatrices*>(dynamic_shared_memory())[pipeline];
}
__device__ inline PipelineState& state_of(int pipeline) {
  return reinterpret_cast<PipelineState*>(dynamic_shared_memory() + kMatrixBytes)[pipeline];
}

// The same value, which the compiler now knows to be equal across the warp.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// Row `row` of a band is head `row % kPack` of the unit, at line `row / kPack`.
__device__ inline int head_of(int unit, int row) { return unit * kPack + row % kPack; }
