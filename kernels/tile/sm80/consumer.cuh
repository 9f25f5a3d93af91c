// The back end for compute capability 8.0 and up: a block runs one task, and its warps both copy and multiply.
//
// Tiles come by cp.async through a ring of STAGES, with one barrier for each. The first HELD_IN_REGISTERS of a band's
// held matrices stay in registers, and any other in shared memory. BLOCKS blocks share a multiprocessor, and hide each
// other's waits.
#pragma once
#include "tile/band.cuh"
#include "tile/loader.cuh"
#include "tile/sm80/products.cuh"

constexpr int kThreads = kBands * kRoles * kWarpgroupSize, kBlocks = BLOCKS;
constexpr int kStages = STAGES, kHeldInRegisters = HELD_IN_REGISTERS;
static_assert(kStages >= 2, "copies overlap products only with two stages");
static_assert(kShares == 1, "only wgmma takes a share of the channels");
static_assert(!kScatter || (kHeldInRegisters == 0 && !kIsTf32), "ldmatrix transposes 16-bit values in shared memory");

struct SharedMemory {
  StreamedLines streamed[kStages];
#if HELD_IN_REGISTERS == 0
  Matrix<kKeyDim, kTileSize> key_like[kBands];
#endif
#if HELD_IN_REGISTERS < 2 && PASS != FORWARD_PASS
  Matrix<kValueDim, kTileSize> value_like[kBands];
#endif
#if SCATTER
  Stash stash;
#endif
  StageMetadata metadata[kStages];
  Handover handover;
  Task task;
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES, "too much shared memory");

__device__ inline SharedMemory& shared() { return *reinterpret_cast<SharedMemory*>(dynamic_shared_memory()); }

class Consumer : public Band<Consumer> {
  static constexpr int kBarrier = 1;  // a named one, because each role waits at its own instruction

  const Loader& loader;
  const bool copies;  // thin stages leave some warps nothing to copy
  Loader::Stream stream;
  int unsent, slot = 0;
  Operands<kKeyDim> key_operands;
  Operands<kValueDim> value_operands;

 public:
  // Starts the first copies, and loads what stays in registers meanwhile.
  __device__ Consumer(const Loader& loader, int warp)
      : Band{kIsTall ? warp / 4 : 0, kRoles > 1 ? warp / 4 : 0},
        loader(loader),
        copies(kCopyThreads == kThreads || warp < kCopyWarps),
        stream(loader.start_stream()),
        unsent(loader.steps()) {
    if (threadIdx.x == 0) loader.write(shared().task);
    if (threadIdx.x < kWindowLines) shared().task.lines[threadIdx.x] = loader.window().line(threadIdx.x);
    if (copies) copy_held();
#pragma unroll 1
    for (int first = 0; first < kStages - 1; first++) send(first);
    sync();
    load_held(0), load_held(1);
  }

  __device__ const Task& task() const { return shared().task; }
  __device__ StreamedLines& streamed() const { return shared().streamed[slot]; }
  __device__ const StageMetadata& metadata() const { return shared().metadata[slot]; }
  __device__ Handover& handover() const { return shared().handover; }
#if HELD_IN_REGISTERS == 0
  __device__ const auto& held_key_like() const { return shared().key_like[band]; }
#else
  __device__ const auto& held_key_like() const { return key_operands; }
#endif
#if HELD_IN_REGISTERS < 2 && PASS != FORWARD_PASS
  __device__ const auto& held_value_like() const { return shared().value_like[band]; }
#else
  __device__ const auto& held_value_like() const { return value_operands; }
#endif
#if SCATTER
  __device__ Stash& stash() const { return shared().stash; }
#endif

  // A warp skips what holds no bit of its own rows, unless the others need its cells.
  template <typename Body>
  __device__ void for_each_tile(Body body) {
    const int begin = loader.piece.begin * kParts, end = loader.piece.end * kParts;
#pragma unroll 1
    for (int repeat = 0; repeat < loader.repeats(); repeat++) {
#pragma unroll 1
      for (int step = begin; step < end; step++) {
        wait_for_copies<kStages - 2>();
        sync();
        send(slot == 0 ? kStages - 1 : slot - 1);
        const Tile tile = {first_slot_at(step), repeat, false};
        if (kScatter || warp_has_bits(tile)) body(tile);
        slot = slot == kStages - 1 ? 0 : slot + 1;
      }
    }
  }

  // The one barrier stands for all of these.
  __device__ void release_stage() const {}
  __device__ void release_held() const {}
  __device__ void skip(const Tile&) const {}
  __device__ void take_turn() const {}
  __device__ void pass_turn() const {}

  __device__ void sync() const { sync_threads(kBarrier, kThreads); }
  __device__ bool sync_any(bool vote) const { return sync_threads_any(kBarrier, kThreads, vote); }

 private:
  __device__ void copy_held() const {
#pragma unroll
    for (int each = 0; each < kBands; each++) {
#if HELD_IN_REGISTERS == 0
      loader.copy_band(shared().key_like[each], loader.held_key_like(), loader.rows_of(each));
#endif
#if HELD_IN_REGISTERS < 2 && PASS != FORWARD_PASS
      loader.copy_band(shared().value_like[each], loader.held_value_like(), loader.rows_of(each));
#endif
    }
  }

  __device__ void load_held(int side) {
    const int batch = loader.site.batch, head = loader.first_held_head() + own_row(side) % kPack;
    const int line = max(site(own_row(side)).line, 0);
    if (kHeldInRegisters >= 1) key_operands.load(loader.held_key_like().at(batch, head, line), side);
    if (kHeldInRegisters >= 2) value_operands.load(loader.held_value_like().at(batch, head, line), side);
  }

  __device__ void send(int to) {
    if (unsent-- > 0 && copies) {
      const Loader::Step step = loader.take_step(stream);
      const Loader::StageRows columns = loader.columns_of(step);
      loader.copy_lines(shared().streamed[to], columns, loader.streamed_head(step));
      loader.describe(shared().metadata[to], step.found.place, loader.bits_of(step), columns,
                      loader.streamed_head(step));
    }
    commit_copies();
  }

  __device__ bool warp_has_bits(const Tile& tile) const {
    const u64 bits = metadata().bits[window_line(own_row(lane_in_quad() % 2))];
    return __any_sync(kWholeWarp, (bits >> tile.first_slot & lowest_bits(kStageLines)) != 0);
  }
};

template <typename ConsumeTask>
__device__ inline void run_block(const Problem& problem, const Gradients& grads, const TilePlan& plan,
                                 ConsumeTask consume_task) {
  const int warp = uniform(threadIdx.x / kWarpSize);
  Loader loader(problem, grads, plan, warp);
  if (!loader.start_task(blockIdx.x)) return;
  Consumer consumer(loader, warp);
  consume_task(consumer);
  wait_for_own_copies();
  if (!kIsListed && !consumer.is_whole()) consumer.merge_if_last(problem, grads, plan);
}
