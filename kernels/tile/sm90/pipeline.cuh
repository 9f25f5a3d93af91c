// Hopper's back end: what a block keeps in shared memory, and how it passes between threads.
//
// A block stays on its multiprocessor and runs PIPELINES independent pipelines. A pipeline's producer warps draw tasks,
// copy a window's own lines into one of HELD_STAGES buffers, and stream its tiles through a ring of stages, by TMA or
// cp.async. Its consumers are warpgroups. Full and empty mbarriers guard every buffer.
//
// With STREAMS_OUTPUTS, the query pass's stream starts with the outputs of each band. With HOLDS_IN_REGISTERS,
// consumers take their own lines out of the buffer before their first tile, which frees it for the next task's.
#pragma once
#include "tile/sm90/epilogue.cuh"

constexpr int kPipelines = PIPELINES, kHeldStages = HELD_STAGES, kCouriers = 2 * kRelays;
constexpr int kPipelineConsumers = kBands * kRoles, kConsumers = kPipelines * kPipelineConsumers;
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize, kBlocks = 1;
constexpr bool kHoldsInRegisters = HOLDS_IN_REGISTERS;
static_assert(!kHoldsInRegisters || !(kScatter || kRelays), "transposed products read held lines from shared memory");
static_assert(sizeof(Element) == 2, "wgmma transposes only 16-bit values");
static_assert(kCopyWarps * kPipelines + kCouriers <= 4, "all producers and couriers share one warpgroup");
static_assert(!STREAMS_OUTPUTS || kParts == 1, "a band's outputs must fit a stage");

constexpr bool kIsWide = kKeyDim > 128 || kValueDim > 128;
static_assert(kConsumers <= 4, "register budgets exist for up to four consumers");
constexpr int kProducerRegisters = kConsumers > 2 ? 32 : kIsWide || kRelays ? 40 : 56;
constexpr int kConsumerRegisters = kConsumers == 4 ? 112 : kConsumers == 3 ? 160 : kIsWide || kRelays ? 232 : 224;

// Named barriers: one for each band's consumers, one for each band's turn, and one for each pipeline's producer warps.
constexpr int kFirstConsumerBarrier = 1, kFirstTurnBarrier = 5, kFirstProducerBarrier = 8;

template <int kSlots>
struct Ring {
  Mbarrier full[kSlots], empty[kSlots];
};

// If there is no choice, the compiler can fold the index into its addresses.
template <int kCount>
__device__ inline int one_of(int index) {
  return kCount > 1 ? index : 0;
}

// One side's place in a ring. As one number it stays in a uniform register, where a parity by itself would not.
template <int kSlots>
struct Cursor {
  u32 state = 0;

  __device__ u32 slot() const { return one_of<kSlots>(state / 2); }
  __device__ u32 parity() const { return state % 2; }
  __device__ void advance() { state = slot() == kSlots - 1 ? parity() ^ 1 : state + 2; }
};

using HeldLines = LinePair<kTileSize, PASS != FORWARD_PASS>;
// A task is written before its held lines, and read after they are given up.
constexpr int kTaskSlots = kHeldStages + 2;

// Where consumers rearrange what they have computed. Wide lines leave no room for epilogues.
union Workspace {
  EpilogueBuffer epilogues[kIsWide ? 1 : kBands * 4];  // for each warp
  Handover handover;
#if SCATTER
  Stash stash;
#endif
};

// With RELAYS, one band's share of a tile's query gradients, as `QuerySums` lays them out.
struct Parcel {
  float2 pairs[kPanelWidth / 8][kTileSize][4];

  // A tile's first.
  __device__ static Parcel* of(const QuerySums& sums, i64 tile) {
    return reinterpret_cast<Parcel*>(sums.data) + tile * kBands;
  }
};
struct Post {
  Mbarrier full[2], empty;  // a full one for each courier
};
constexpr int kRelayBytes = kRelays * kBands * (2 * sizeof(CellMatrix) + sizeof(Parcel) + sizeof(Post));

constexpr int kFixedBytes = kRelayBytes + kHeldStages * (kBands * sizeof(HeldLines) + sizeof(Ring<1>)) +
                            sizeof(Workspace) + kTaskSlots * sizeof(Task) + 16;
constexpr int kStageBytes = sizeof(StreamedLines) + sizeof(StageMetadata) + sizeof(Ring<1>);
constexpr int kStages = (SHARED_BYTES / kPipelines - kFixedBytes) / kStageBytes;
static_assert(kStages >= 2, "too much shared memory: copies overlap products only if two stages fit");

struct PipelineMatrices {
  HeldLines held[kHeldStages][kBands];
  StreamedLines streamed[kStages];
  Workspace workspace;
#if RELAYS
  CellMatrix score_grads[2][kBands];  // of the last two tiles
  Parcel parcels[kBands];
#endif
};

struct PipelineState {
  Task tasks[kTaskSlots];
  StageMetadata stages[kStages];
  Ring<kHeldStages> held_ring;
  Ring<kStages> stage_ring;
  u32 drawn[2];  // passes a task number between producer warps
#if RELAYS
  Post posts[kBands];
#endif

  __device__ void initialise() {
    // A producer thread arrives after its copies, a warp after any ordinary stores, and a task's writer once more.
    for (int i = 0; i < kHeldStages; i++) {
      held_ring.full[i].initialise(kCopyThreads + !kIsCondensed * kCopyWarps + 1);
      held_ring.empty[i].initialise(kWarpgroupSize * kPipelineConsumers + kCouriers);
    }
    for (int i = 0; i < kStages; i++) {
      stage_ring.full[i].initialise(kCopyThreads + kDescribesTiles * kCopyWarps);
      stage_ring.empty[i].initialise(kWarpgroupSize * kPipelineConsumers);
    }
#if RELAYS
    for (Post& post : posts) {
      for (Mbarrier& full : post.full) full.initialise(kWarpgroupSize);
      post.empty.initialise(1);
    }
#endif
  }
};

constexpr int kMatrixBytes = kPipelines * sizeof(PipelineMatrices);
static_assert(kMatrixBytes + kPipelines * sizeof(PipelineState) <= SHARED_BYTES, "kStages must fit");

__device__ inline PipelineMatrices& matrices_of(int pipeline) {
  return reinterpret_cast<PipelineMatrices*>(dynamic_shared_memory())[one_of<kPipelines>(pipeline)];
}
__device__ inline PipelineState& state_of(int pipeline) {
  return reinterpret_cast<PipelineState*>(dynamic_shared_memory() + kMatrixBytes)[one_of<kPipelines>(pipeline)];
}
