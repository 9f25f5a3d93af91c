// The producer warps of a pipeline: they draw tasks and keep the consumers' buffers full.
#pragma once
#include "tile/loader.cuh"
#include "tile/sm90/pace.cuh"
#include "tile/sm90/pipeline.cuh"

class Producer : Loader {
  static constexpr int kPreludes = STREAMS_OUTPUTS ? kBands : 0;

  const int pipeline;
  Pace pace;
  Cursor<kStages> stage;
  Cursor<kHeldStages> held;
  Cursor<kTaskSlots> task_slot;

 public:
  __device__ Producer(const Problem& problem, const Gradients& grads, const TilePlan& plan, int warp)
      : Loader(problem, grads, plan, warp), pipeline(warp / kCopyWarps), pace(plan) {}

  __device__ void run() {
    if (pipeline >= kPipelines) return;
    if (kRelays) run_in_order();
    else run_ahead();
    pace.end();
    if (is_leader()) task().piece.segment = kNoSegment;
    open_held();
    close_held();
    wait_for_own_copies();
  }

 private:
  __device__ bool is_leader() const { return copy_thread() == 0; }
  __device__ bool is_first_warp() const { return uniform(threadIdx.x / kWarpSize) % kCopyWarps == 0; }
  __device__ Task& task() const { return state_of(pipeline).tasks[task_slot.slot()]; }
  __device__ StreamedLines& streamed() const { return matrices_of(pipeline).streamed[stage.slot()]; }

  // Every task draws one more, early, so that its wait hides in the task's own. The last draw wraps to 0.
  __device__ void run_ahead() {
    u32 number = pipeline * gridDim.x + blockIdx.x;
    for (int round = 0; number < plan.task_count; round++) {
      const u32 drawn = is_leader() ? atomicInc(plan.tasks_drawn, plan.task_count - 1) : 0;
      const bool exists = start_task(number);
      if (exists && is_leader()) write(task());
      if (is_leader()) mailbox(round) = drawn;
      if (exists) send_task();
      number = kPipelines * gridDim.x + collect(round);
    }
  }

  // Tasks that wait for earlier ones are drawn only when they can start, the first too.
  __device__ void run_in_order() {
    for (int round = 0;; round++) {
      if (is_leader()) mailbox(round) = atomicInc(plan.tasks_drawn, plan.task_count + gridDim.x - 1);
      const u32 number = collect(round);
      if (number >= plan.task_count) return;
      start_task(plan.first_task + number);
      if (is_leader()) write(task());
      send_task();
    }
  }

  __device__ u32& mailbox(int round) const { return state_of(pipeline).drawn[round % 2]; }
  __device__ u32 collect(int round) const {
    sync_threads(kFirstProducerBarrier + pipeline, kCopyThreads);
    return uniform(mailbox(round));
  }

  // With one held buffer, which the last task gives up late, the stream starts ahead of the held lines.
  __device__ void send_task() {
    const int messages = kPreludes + steps();
    const int ahead = kHeldStages == 1 && !kHoldsInRegisters ? min(messages, kStages - 1) : 0;
    Stream stream = start_stream();
#pragma unroll 1
    for (int message = 0;; message++) {
      if (message == ahead) send_held();
      if (message == messages) break;
      if (kMayKeepPace && is_first_warp() && message >= kPreludes) pace.keep(message - kPreludes, steps());
      if (message < kPreludes) send_outputs(message);
      else send_step(take_step(stream));
    }
  }

  __device__ void open_held() {
    state_of(pipeline).held_ring.empty[held.slot()].wait(held.parity() ^ 1);
    if (is_leader()) state_of(pipeline).held_ring.full[held.slot()].arrive();
  }

  __device__ void close_held() {
    state_of(pipeline).held_ring.full[held.slot()].arrive_after_copies();
    if (!kIsCondensed) arrive_after_stores(state_of(pipeline).held_ring.full[held.slot()]);
    held.advance(), task_slot.advance();
  }

  __device__ void send_held() {
    BandRows next = rows_of(0);
    open_held();
    for (int line = copy_thread(); line < kWindowLines; line += kCopyThreads) {
      int* to = &task().lines[line];
      if (kIsCondensed) copy_word_async(shared_address(to), plan.lines + i64(piece.segment) * kWindowLines + line);
      else *to = window().line(line);
    }
#pragma unroll 1
    for (int band = 0; band < kBands; band++) {
      const BandRows rows = next;
      if (band + 1 < kBands) next = rows_of(band + 1);
      copy_held(matrices_of(pipeline).held[held.slot()][band], rows);
    }
    close_held();
  }

  // Both matrices together, or the rows that their copies share would take all the registers.
  __device__ void copy_held(HeldLines& to, const BandRows& rows) const {
    const auto key_like = band_transfer(to.key_like(), held_key_like());
    if constexpr (PASS == FORWARD_PASS) band_copier.copy(rows, true, key_like);
    else band_copier.copy(rows, true, key_like, band_transfer(to.value_like(), held_value_like()));
  }

  __device__ StageMetadata& open_stage() const {
    state_of(pipeline).stage_ring.empty[stage.slot()].wait(stage.parity() ^ 1);
    return state_of(pipeline).stages[stage.slot()];
  }

  __device__ void close_stage() {
    state_of(pipeline).stage_ring.full[stage.slot()].arrive_after_copies();
    if (kDescribesTiles) arrive_after_stores(state_of(pipeline).stage_ring.full[stage.slot()]);
    stage.advance();
  }

  __device__ void send_outputs(int band) {
#if STREAMS_OUTPUTS
    const BandRows rows = rows_of(band);
    StageMetadata& metadata = open_stage();
    copy_band(streamed().value_like(), problem.saved_out(), rows);
    band_copier.for_own_lines(rows, [&](int line, int row) {
      const RowStats* stats = problem.stats.at(site.batch, head_of(site.unit, line), row);
      copy_word_async(shared_address(&metadata.stats[0][line]), &stats->peak);
      copy_word_async(shared_address(&metadata.stats[1][line]), &stats->log_total);
    });
    close_stage();
#endif
  }

  __device__ void send_step(const Step& step) {
    const TileEntries entries(plan, step.found.place);
    const u32 bits = bits_of(step);  // before the wait, which hides the look-up
    StageMetadata& metadata = open_stage();
    const StageRows columns = columns_of(step);
    const int head = streamed_head(step);
    if (kListsThinTiles) send_entries(metadata, entries, head);  // first, to free its registers
    if (!load_by_tma(columns, head)) copy_lines(streamed(), columns, head);
    describe(metadata, step.found.place, bits, columns, head);
    close_stage();
  }

  // If this warp's lines are consecutive rows, leaves them to TMA, which disturbs the consumers less. In a marked plan
  // they always are, and TMA gives zeros past the last. Of the others, only tall windows have enough to pay for a test.
  __device__ bool load_by_tma(const StageRows& columns, int head) const {
    if (!(kIsTall || kIsMarked) || !plan.has_maps) return false;
    const int first_row = uniform(columns.rows[0]), first_line = stage_copier.first_line;
    if (!kIsMarked && !__all_sync(kWholeWarp, columns.rows[0] - first_row == stage_copier.own_line(0) - first_line))
      return false;
    if (is_elected()) {
      Mbarrier& full = state_of(pipeline).stage_ring.full[stage.slot()];
      full.expect_bytes(sizeof(StreamedLines) / kCopyWarps);
      const auto load = [&](auto& to, const TensorMap& from) {
#pragma unroll
        for (int panel = 0; panel < to.kPanels; panel++)
          tma_load(shared_address(&to) + first_line * kLineBytes + panel * to.kPanelBytes, from, site.batch, head,
                   first_row, panel * kPanelWidth, full);
      };
      load(streamed().key_like(), plan.streamed[0]);
      if (!kValueIsKey) load(streamed().value_like(), plan.streamed[1]);
    }
    __syncwarp();
    return true;
  }
  static_assert(!kIsTall || StageRows::kCount == 1, "the test looks at one row in each lane");
};
