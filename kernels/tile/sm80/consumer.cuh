// The back end for compute capability 8.0 and up: a block runs one task, and its warps both copy and multiply.
//
// Tiles come by cp.async in rounds, each behind one barrier, and the next is copied while one is used. A round has a
// stage from each of SENDERS groups of warps, so that thin stages, which save registers, need no more barriers than
// whole tiles. The first HELD_IN_REGISTERS of a band's held matrices stay in registers, and any other in shared memory.
// BLOCKS blocks share a multiprocessor, and hide each other's waits.
#pragma once
#include "tile/band.cuh"
#include "tile/loader.cuh"
#include "tile/sm80/products.cuh"

constexpr int kThreads = kBands * kRoles * kWarpgroupSize, kBlocks = BLOCKS;
constexpr int kSenders = SENDERS, kStages = 2 * kSenders, kHeldInRegisters = HELD_IN_REGISTERS;
constexpr bool kHidesCells = kHasMasks || kHasBias || kHasScoreMod;  // whether a listed cell can be hidden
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
  Origins origins;  // of the first head, where they take no registers
  Task task;
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES, "too much shared memory");

__device__ inline SharedMemory& shared() { return *reinterpret_cast<SharedMemory*>(dynamic_shared_memory()); }

class Consumer : public Band<Consumer> {
  static constexpr int kBarrier = 1;  // a named one, because each role waits at its own instruction

  const Loader& loader;
  Loader::Stream stream;
  u32 slot = 0;
  Operands<kKeyDim> key_operands;
  Operands<kValueDim> value_operands;

 public:
  // Starts the first copies, and loads what stays in registers meanwhile.
  __device__ Consumer(const Loader& loader, int warp)
      : Band{kIsTall ? warp / 4 : 0, kRoles > 1 ? warp / 4 : 0},
        loader(loader),
        stream(loader.start_stream(sender(warp))) {
    const Origins origins = loader.origins_of(loader.streamed_head({}));
    if (threadIdx.x == 0) loader.write(shared().task), shared().origins = origins;
    if (threadIdx.x < kWindowLines) shared().task.lines[threadIdx.x] = loader.window().line(threadIdx.x);
    if (kCopyThreads == kThreads || warp < kCopyWarps) copy_held();
    if (loader.steps() > 0) send(loader, warp, 0, origins, true);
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

  template <typename Body>
  __device__ void for_each_tile(Body body) {
#pragma unroll 1
    for (int repeat = 0; repeat < loader.repeats(); repeat++) {
#pragma unroll 1
      for (int left = uniform(task().piece.end - task().piece.begin) * kParts; left > 0; left -= kSenders) {
        wait_for_copies();
        sync();
        const bool wraps = left == kSenders, is_last = wraps && repeat == loader.repeats() - 1;
        // The stream is a round ahead. Told so afresh, it needs no counters of its own.
        stream.step = wraps ? task().piece.begin * kParts : task().piece.end * kParts - left + kSenders;
        stream.repeat = repeat + wraps;
        run_round(body, {kSenders == kParts ? 0 : first_slot_at(-left), repeat, false}, is_last);
        slot = kSenders > 1 ? slot % kStages : slot ^ 1;
      }
    }
  }

  // The one barrier stands for all of these.
  __device__ void release_stage() const {}
  __device__ void leave_stage() const {}
  __device__ void release_left_stage() const {}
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
    const int line = max(site(opaque(own_row(side))).line, 0);
    if (kHeldInRegisters >= 1) key_operands.load(loader.held_key_like().at(batch, head, line), side);
    if (kHeldInRegisters >= 2) value_operands.load(loader.held_value_like().at(batch, head, line), side);
  }

  // Sends the next round, and works on this one. With so few warps, every branch leaves the tensor cores idle.
  template <typename Body>
  __device__ void run_round(Body body, Tile tile, bool is_last) {
    if (kSenders == 1 && has_work(tile)) {
      send_next(!is_last);  // whatever comes, so that its addresses are worked out among the products
      return body(tile);
    }
    if (!is_last) send_next(true);
    if (kSenders == 1) return;
    if (!kHidesCells && __all_sync(kWholeWarp, own_bits() == ~0ull)) {
      tile.is_full = true;
#pragma unroll 1
      for (int i = 0; i < kSenders; i++, slot++, tile.first_slot += kStageLines) body(tile);
    } else {
#pragma unroll 1
      for (int i = 0; i < kSenders; i++, slot++, tile.first_slot += kStageLines)
        if (has_work(tile)) body(tile);
    }
  }

  // The task is read again from shared memory, so that between rounds only the stream takes registers.
  __device__ void send_next(bool exists) {
    const u32 thread = kRoles > 1 ? uniform(threadIdx.x) : opaque(threadIdx.x), warp = thread % kThreads / kWarpSize;
    Loader again(loader.problem, loader.grads, loader.plan, warp);
    again.resume(task());
    send(again, warp, slot ^ kSenders, shared().origins, exists);
  }

  // Fills a warp's stage of a round. Past the end of the stream, it describes the first tile again.
  __device__ void send(const Loader& loader, int warp, int first_stage, const Origins& origins, bool exists) {
    if (!copies(warp)) return;
    Loader::Step step = loader.take_step<kSenders>(stream, sender(warp));
    if (!exists) step.repeat = 0;
    const Loader::StageRows columns = loader.columns_of(step);
    const int to = first_stage + sender(warp), head = loader.streamed_head(step);
    loader.copy_lines(shared().streamed[to], columns, origins, kIsKeyPass && kIsGrouped ? step.repeat : 0, exists);
    loader.describe(shared().metadata[to], step.found.place, loader.bits_of(step), columns, head);
    commit_copies();
  }

  // Thin stages leave some warps nothing to copy.
  __device__ static bool copies(u32 warp) {
    return kSenders * kCopyThreads == kThreads || warp < kSenders * kCopyWarps;
  }
  __device__ static int sender(u32 warp) { return warp / kCopyWarps % kSenders; }

  // The word of one of this thread's rows. Its quad has both.
  __device__ u64 own_bits() const { return metadata().bits[window_line(own_row(lane_in_quad() % 2))]; }

  // A warp skips what holds no bit of its own rows, unless the others need its cells.
  __device__ bool has_work(const Tile& tile) const {
    return kScatter || __any_sync(kWholeWarp, (own_bits() >> tile.first_slot & lowest_bits(kStageLines)) != 0);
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
