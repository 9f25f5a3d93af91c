// A consumer warpgroup's view of the pipeline, and the way every tile kernel starts.
#pragma once
#include "tile/sm90/producer.cuh"

// The tile in the current stage.
struct Tile {
  int index;     // in the plan
  int repeat;    // which head of the unit, in the key pass
  bool is_last;  // of the task
};

class Consumer {
  static constexpr bool kTakesTurns = kIsTall && !kNeedsPositions;  // a turn should not wait for global memory

  Cursor<kStages> stage;
  Cursor<kHeldStages> held;
  Cursor<kTaskSlots> task_slot;

 public:
  const int number, pipeline, band;

  __device__ explicit Consumer(int number) : number(number), pipeline(number / kBands), band(number % kBands) {}

  __device__ const Task& task() const { return state_of(pipeline).tasks[task_slot.slot()]; }
  __device__ const Lines& held_lines(int which) const { return matrices_of(pipeline).held[held.slot()][band][which]; }
  __device__ const Lines& streamed_lines(int which) const {
    return matrices_of(pipeline).streamed[stage.slot()][which];
  }
  __device__ const StageMetadata& metadata() const { return state_of(pipeline).stages[stage.slot()]; }

  // A row of this band: its place in the window, and in the tensors. A line of -1 is padding.
  __device__ int window_line(int row) const { return band * kBandLines + row / kPack; }
  __device__ Site site(int row) const {
    return {task().batch, head_of(task().unit, row), task().lines[window_line(row)]};
  }

  __device__ bool is_whole() const { return uniform(task().piece.split) == kWhole; }

  // Stores the first kDim sums of the band's rows, each times its side's factor.
  template <int kDim>
  __device__ void store_rows(const View<Element>& to, const float (&sums)[kSums], const float (&factors)[2]) const {
    constexpr int kRounds = EpilogueBuffer<kWidth>::kRounds;
    EpilogueBuffer<kWidth>& epilogue = matrices_of(pipeline).workspace.epilogues[band][own_row(0) / 16];
    const HeadRows<Element> first_head(to, task().batch, head_of(task().unit, 0), epilogue.channel());
#pragma unroll
    for (int side = 0; side < 2; side++) {
      Element* rows[kRounds];
      bool exists[kRounds];
#pragma unroll
      for (int round = 0; round < kRounds; round++) {
        const int row = own_row(side) / 8 * 8 + epilogue.line(round), line = site(row).line;
        rows[round] = first_head[line] + row % kPack * to.head_stride, exists[round] = line >= 0;
      }
#pragma unroll
      for (int first = 0; first < kDim; first += Lines::kPanelWidth) {
        epilogue.write(sums, side, first / Lines::kPanelWidth, factors[side]);
        const bool present = kDim == kWidth || first + epilogue.channel() < kDim;
#pragma unroll
        for (int round = 0; round < kRounds; round++)
          store_vector_if(rows[round] + first, epilogue.read(round), exists[round] && present);
      }
    }
  }

  // Where this band lies in the split buffers, for split number `split` of the task's batch-head.
  __device__ i64 split_slot(const TilePlan& plan, int split) const {
    return (i64(task().batch_head) * plan.split_count + split) * kBands + band;
  }
  __device__ float* split_sums(const TilePlan& plan, int split, int row) const {
    return plan.splits.sums + (split_slot(plan, split) * kTileSize + row) * kSplitWidth;
  }
  __device__ float* own_split(const TilePlan& plan, int row) const { return split_sums(plan, task().piece.split, row); }

  // Gives each of this warp's 16 rows to a subwarp, a few rows at a time.
  template <typename Visit>
  __device__ static void for_each_row(Visit visit) {
#pragma unroll 1
    for (int done = 0; done < 16; done += kWarpSize / kLanes)
      visit(own_row(0) / 16 * 16 + done + lane_in_warp() / kLanes);
  }

  // After a split is stored: whichever warp is the last to finish its 16 rows joins their splits.
  __device__ void merge_if_last(const Problem& problem, const Gradients& grads, const TilePlan& plan) const {
    const int split = task().piece.split, tail_splits = plan.tail_splits;
    const Siblings siblings =
        plan.split_count ? plan.splits.siblings[split] : Siblings{split / tail_splits * tail_splits, tail_splits};
    u32* counter = plan.splits.counters + split_slot(plan, siblings.first) * 4 + own_row(0) / 16;
    if (!is_last_split<kWarpSize>(counter, siblings.count)) return;
    for_each_row([&](int row) {
      const Splits splits = {split_sums(plan, siblings.first, row), kBands * kTileSize * kSplitWidth,
                             uniform(siblings.count)};
      merge_splits(problem, grads, site(row), splits);
    });
  }

  template <typename Body>
  __device__ void for_each_task(Body body) {
    if (band == kBands - 1) pass_turn();
    for (;; held.advance(), task_slot.advance()) {
      state_of(pipeline).held_ring.full[held.slot()].wait(held.parity());
      if (uniform(task().piece.segment) == kNoSegment) break;
      body();
    }
    if (band == 0) take_turn();  // leaves no barrier half full
  }

  // `body` must take and pass its turn, and release the stage, and on the last tile the held lines. Tiles with no bit
  // in this band may be skipped.
  template <typename Body>
  __device__ void for_each_tile(Body body) {
    const int begin = uniform(task().piece.begin), end = uniform(task().piece.end);
    const int repeats = kIsKeyPass && kIsGrouped && !kIsListed ? uniform(task().repeats) : 1;
    if (begin == end) release_held();
    bool skipped = false;
#pragma unroll 1
    for (int repeat = 0; repeat < repeats; repeat++) {
#pragma unroll 1
      for (int index = begin; index < end; index++) {
        const Tile tile = {index, repeat, index == end - 1 && repeat == repeats - 1};
        wait_for_stage();
        // A band's own columns usually start late or end early, so only those tiles are looked at.
        const bool may_be_empty = kIsTall && (skipped || index == begin || end - index < kBands);
        skipped = may_be_empty && !band_has_bits();
        if (skipped) skip(tile);
        else body(tile);
      }
    }
  }

  __device__ void wait_for_stage() const {
    state_of(pipeline).stage_ring.full[stage.slot()].wait(stage.parity());
    fence_for_tensor_cores();
  }

  __device__ void release_stage() {
    state_of(pipeline).stage_ring.empty[stage.slot()].arrive();
    stage.advance();
  }

  __device__ void release_held() const { state_of(pipeline).held_ring.empty[held.slot()].arrive(); }

  __device__ void skip(const Tile& tile) {
    take_turn(), pass_turn();
    if (tile.is_last) release_held();
    release_stage();
  }

  // Bands that share a stream fall into step: all want the tensor cores, then all want the exponential unit. Taking
  // turns at one phase of each tile keeps them apart.
  __device__ void take_turn() const {
    if (kTakesTurns) sync_threads(kFirstTurnBarrier + band, 2 * kWarpgroupSize);
  }

  __device__ void pass_turn() const {
    if (kTakesTurns) arrive_at(kFirstTurnBarrier + (band == kBands - 1 ? 0 : band + 1), 2 * kWarpgroupSize);
  }

  __device__ void sync() const { sync_threads(kFirstConsumerBarrier + number, kWarpgroupSize); }
  __device__ bool sync_any(bool vote) const {
    return sync_threads_any(kFirstConsumerBarrier + number, kWarpgroupSize, vote);
  }

 private:
  // Every warp reads all the band's words, so the four agree without talking.
  __device__ bool band_has_bits() const {
    const uint4 words =
        *reinterpret_cast<const uint4*>(metadata().bits + band * kBandLines + 2 * lane_in_warp() % kBandLines);
    return __any_sync(kWholeWarp, words.x | words.y | words.z | words.w);
  }
};

// Runs the block: the first warpgroup produces, and each of the others calls `consume_task` for each of its tasks.
template <typename ConsumeTask>
__device__ inline void run_block(const Problem& problem, const Gradients& grads, const TilePlan& plan,
                                 ConsumeTask consume_task) {
  if (threadIdx.x < kPipelines) state_of(threadIdx.x).initialise();
  __syncthreads();
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < 4) {
    shrink_registers<kProducerRegisters>();
    Producer(problem, grads, plan, warp).run();
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer consumer(warp / 4 - 1);
    consumer.for_each_task([&] {
      consume_task(consumer);
      if (!kIsListed && !consumer.is_whole()) consumer.merge_if_last(problem, grads, plan);
    });
  }
}
