// A consumer warpgroup's view of the pipeline, and the way a block runs on Hopper.
#pragma once
#include "tile/band.cuh"
#include "tile/sm90/courier.cuh"
#include "tile/sm90/producer.cuh"
#include "tile/sm90/products.cuh"

class Consumer : public Band<Consumer> {
  static constexpr bool kTakesTurns = TAKES_TURNS;
  // Whether a tile's last products may still run when the next tile's begin. Three bands fill each other's gaps anyway.
  static constexpr bool kRunsOn = PASS == FORWARD_PASS && kBands == 2 && kHoldsInRegisters;
  static_assert(!kRunsOn || kStages > 2, "two stages are then in use at a time, and copies need another");
  static constexpr int kNoStage = -1;

  const TilePlan& plan;
  const int number, pipeline;  // of the band, among those of all pipelines
  Cursor<kStages> stage;
  Cursor<kHeldStages> held;
  Cursor<kTaskSlots> task_slot;
  int left_stage = kNoStage;  // the last tile's, while its products run on
  Operands<kKeyDim> key_operands;
  Operands<kValueDim> value_operands;

 public:
  u32 parcels_sent = 0;  // with RELAYS

  __device__ Consumer(const TilePlan& plan, int number, int role)
      : Band{number % kBands, role}, plan(plan), number(number), pipeline(number / kBands) {}

  __device__ const Task& task() const { return state_of(pipeline).tasks[task_slot.slot()]; }
  __device__ HeldLines& held_lines() const { return matrices_of(pipeline).held[held.slot()][band]; }
#if HOLDS_IN_REGISTERS
  __device__ const auto& held_key_like() const { return key_operands; }
  __device__ const auto& held_value_like() const { return value_operands; }
#else
  __device__ const auto& held_key_like() const { return held_lines().key_like(); }
  __device__ const auto& held_value_like() const { return held_lines().value_like(); }
#endif
  __device__ StreamedLines& streamed() const { return matrices_of(pipeline).streamed[stage.slot()]; }
  __device__ const StageMetadata& metadata() const { return state_of(pipeline).stages[stage.slot()]; }
  __device__ Handover& handover() const { return matrices_of(pipeline).workspace.handover; }
#if SCATTER
  __device__ Stash& stash() const { return matrices_of(pipeline).workspace.stash; }
#endif

  // As the band's, but by whole cache lines where there is room to rearrange them.
  template <int kDim, int kSums>
  __device__ void store_rows(const View<Element>& to, const float (&sums)[kSums], const float (&factors)[2]) const {
    if (kIsWide) return Band::store_rows<kDim>(to, sums, factors);
    constexpr int kRounds = EpilogueBuffer::kRounds;
    EpilogueBuffer& epilogue = matrices_of(pipeline).workspace.epilogues[4 * band + own_row(0) / 16];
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
      for (int first = 0; first < kDim; first += kPanelWidth) {
        epilogue.write(sums, side, first / kPanelWidth, factors[side]);
        const bool present = first + kPanelWidth <= kDim || first + epilogue.channel() < kDim;
#pragma unroll
        for (int round = 0; round < kRounds; round++)
          store_vector_if(rows[round] + first, epilogue.read(round), exists[round] && present);
      }
    }
  }

  template <typename Body>
  __device__ void for_each_task(Body body) {
    if (band == kBands - 1) pass_turn();
    for (;; held.advance(), task_slot.advance()) {
      state_of(pipeline).held_ring.full[held.slot()].wait(held.parity());
      if (uniform(task().piece.segment) == kNoSegment) break;
      if (kIsMarked) fence_for_tensor_cores();
      body();
    }
    if (band == 0) take_turn();  // leaves no barrier half full
  }

  // `body` must take and pass its turn, and release the stage, and on the last tile the held lines. Tiles with no bit
  // in this band may be skipped.
  template <typename Body>
  __device__ void for_each_tile(Body body) {
    const int begin = uniform(task().piece.begin) * kParts, end = uniform(task().piece.end) * kParts;
    const int repeats = Band::repeats();
    if (kHoldsInRegisters) for_held([](auto& operands, const auto& lines) { operands.load(lines); });
    if (kHoldsInRegisters || begin == end) state_of(pipeline).held_ring.empty[held.slot()].arrive();
    if constexpr (kRelays) return for_each_relayed_tile(end - begin, body);
    bool skipped = false;
#pragma unroll 1
    for (int repeat = 0; repeat < repeats; repeat++) {
#pragma unroll 1
      for (int step = begin; step < end; step++) {
        const Tile tile = {first_slot_at(step), repeat, step == end - 1 && repeat == repeats - 1};
        wait_for_stage();
        // A band's own columns usually start late or end early, so only those tiles are looked at.
        const bool may_be_empty = kIsTall && (skipped || step == begin || end - step <= (kBands - 1) * kParts);
        skipped = may_be_empty && !band_has_bits();
        if (skipped) catch_up(), skip(tile);
        else body(tile);
      }
    }
    catch_up();
    // Only a pass that scatters has a `pace`.
    if (kHoldsInRegisters) for_held([&](auto& operands, const auto&) { operands.keep_until_here(plan.pace); });
  }

  __device__ void wait_for_stage() const {
    state_of(pipeline).stage_ring.full[stage.slot()].wait(stage.parity());
    if (!kIsMarked || !plan.has_maps) fence_for_tensor_cores();  // or else TMA has brought the lines
  }

  __device__ void release_stage() {
    state_of(pipeline).stage_ring.empty[stage.slot()].arrive();
    stage.advance();
  }

  // Instead of a wait for the tile's last products and the release of its stage. Both may be put off until the next
  // tile has waited for its first, and calls `release_left_stage`.
  __device__ void leave_stage() {
    if (kRunsOn) left_stage = stage.slot(), stage.advance();
    else wait_for_products(), release_stage();
  }

  __device__ void release_left_stage() {
    if (kRunsOn && left_stage != kNoStage) state_of(pipeline).stage_ring.empty[left_stage].arrive();
    left_stage = kNoStage;
  }

  __device__ void release_held() const {
    if (!kHoldsInRegisters) state_of(pipeline).held_ring.empty[held.slot()].arrive();
  }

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

  // Among the band's consumers.
  __device__ void sync() const { sync_threads(kFirstConsumerBarrier + number, kRoles * kWarpgroupSize); }
  __device__ bool sync_any(bool vote) const {
    return sync_threads_any(kFirstConsumerBarrier + number, kRoles * kWarpgroupSize, vote);
  }

 private:
  __device__ void catch_up() {
    if (kRunsOn) wait_for_products(), release_left_stage();
  }

  template <typename Visit>
  __device__ void for_held(Visit visit) {
    visit(key_operands, held_lines().key_like());
    if (PASS != FORWARD_PASS) visit(value_operands, held_lines().value_like());
  }

  // Each tile comes for all its heads before the next. Empty ones are looked for only at both ends. The relay
  // skips them, and releases the held lines.
  template <typename Body>
  __device__ void for_each_relayed_tile(int tiles, Body body) {
    const int repeats = Band::repeats();
    bool is_empty = true;
#pragma unroll 1
    for (int left = tiles * repeats, repeat = 0; left > 0; left--) {
      wait_for_stage();
      is_empty = (is_empty || left <= repeats) && !band_has_bits();
      body(Tile{0, repeat, false, false, is_empty});
      repeat = repeat + 1 < repeats ? repeat + 1 : 0;
    }
  }

  // Every warp reads all the band's words, so the four agree without talking.
  __device__ bool band_has_bits() const {
    static_assert(!kIsTall || kBandLines >= 2, "a lane reads two words");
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
    if (kConsumers > 1) shrink_registers<kProducerRegisters>();
    Producer(problem, grads, plan, warp).run();
#if RELAYS
    if (warp >= kCopyWarps) Courier(plan, warp - kCopyWarps).run();
#endif
  } else {
    if (kConsumers > 1) grow_registers<kConsumerRegisters>();
    Consumer consumer(plan, (warp / 4 - 1) / kRoles, (warp / 4 - 1) % kRoles);
    consumer.for_each_task([&] {
      consume_task(consumer);
      if (!kIsListed && !kRelays && !consumer.is_whole()) consumer.merge_if_last(problem, grads, plan);
    });
  }
}
