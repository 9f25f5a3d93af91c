// The producer warps of a pipeline: they draw tasks and keep the consumers' buffers full.
#pragma once
#include "tile/sm90/copier.cuh"
#include "tile/sm90/window.cuh"

class Producer : Copier {
  static constexpr int kPreludes = kIsQueryPass ? kBands : 0;

  // What is looked up a tile ahead: its place, and its columns unless they follow from that.
  struct Found {
    Indices columns;
    int place;
  };

  const Problem& problem;
  const Gradients& grads;
  const TilePlan& plan;
  const int pipeline;
  Cursor<kStages> stage;
  Cursor<kHeldStages> held;
  Cursor<kTaskSlots> task_slot;
  Piece piece;
  Site site;
  int key_head;

 public:
  __device__ Producer(const Problem& problem, const Gradients& grads, const TilePlan& plan, int warp)
      : Copier(warp), problem(problem), grads(grads), plan(plan), pipeline(warp / kProducerWarps) {}

  __device__ void run() {
    if (pipeline >= kPipelines) return;
    u32 task = pipeline * gridDim.x + blockIdx.x;
    for (int round = 0; task < plan.task_count; round++) {
      // Every task draws one more, early, so that its wait hides in the task's own. The last draw wraps to 0.
      const u32 drawn = is_leader() ? atomicInc(plan.tasks_drawn, plan.task_count - 1) : 0;
      const bool exists = start_task(task);
      u32& mailbox = state_of(pipeline).drawn[round % 2];
      if (is_leader()) mailbox = drawn;
      if (exists) send_task();
      sync_threads(kFirstProducerBarrier + pipeline, kProducerThreads);
      task = kPipelines * gridDim.x + uniform(mailbox);
    }
    if (is_leader()) state_of(pipeline).tasks[task_slot.slot()].piece.segment = kNoSegment;
    open_held();
    close_held();
    wait_for_own_copies();
  }

 private:
  __device__ bool is_leader() const { return thread() == 0; }
  __device__ int heads_per_unit() const { return !kIsKeyPass ? kPack : kIsGrouped ? grads.heads_per_unit : 1; }
  __device__ int repeats() const { return kIsKeyPass && !kIsListed ? heads_per_unit() : 1; }

  __device__ bool start_task(u32 number) {
    const bool in_tail = number >= plan.first_tail_task;
    const u32 tail_task = number - plan.first_tail_task;
    u32 item, batch_head;
    plan.schedule.locate(in_tail ? plan.first_tail_task + tail_task / plan.tail_splits : number, plan.piece_count, item,
                         batch_head);
    piece = plan.pieces[item];
    if (uniform(piece.segment) == kNoSegment) return false;
    if (in_tail) {
      const u32 length = piece.end - piece.begin, step = tail_task % plan.tail_splits;
      const int begin = piece.begin + length * step / plan.tail_splits,
                end = piece.begin + length * (step + 1) / plan.tail_splits;
      piece = {piece.segment, begin, end, int(tail_task)};
    }
    site = plan.schedule.site(piece.segment / plan.windows_per_pattern, batch_head, 0);
    key_head = site.unit * heads_per_unit() / problem.heads_per_key;
    if (kIsMarked && kHasMasks && problem.masks.is_causal)
      piece = window().within_reach(piece, problem.masks.reach(site.batch));
    if (!is_leader()) return true;
    Task& task = state_of(pipeline).tasks[task_slot.slot()];
    task.piece = piece, task.batch = site.batch, task.unit = site.unit, task.batch_head = batch_head,
    task.repeats = repeats();
    return true;
  }

  // With one held buffer, which the last task gives up late, the stream starts ahead of the held lines.
  __device__ void send_task() {
    const int messages = kPreludes + (piece.end - piece.begin) * repeats();
    const int ahead = kHeldStages == 1 ? min(messages, kStages - 1) : 0;
    int tile = piece.begin, repeat = 0;
    Found next = tile < piece.end ? find(tile) : Found{};
#pragma unroll 1
    for (int message = 0;; message++) {
      if (message == ahead) send_held();
      if (message == messages) break;
      if (message < kPreludes) {
        send_outputs(message);
        continue;
      }
      const Found found = {next.columns, kIsMarked ? next.place : tile};
      const int following = tile + 1 < piece.end ? tile + 1 : piece.begin;
      next = find_after(found, following);
      send_tile(repeat, found);
      repeat += following == piece.begin;
      tile = following;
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
    Indices next = lines_of(0);
    open_held();
    for (int line = thread(); line < kWindowLines; line += kProducerThreads) {
      int* to = &state_of(pipeline).tasks[task_slot.slot()].lines[line];
      if (kIsCondensed) copy_word_async(shared_address(to), plan.lines + i64(piece.segment) * kWindowLines + line);
      else *to = window().line(line);
    }
#pragma unroll 1
    for (int band = 0; band < kBands; band++) {
      const Indices lines = next;
      if (band + 1 < kBands) next = lines_of(band + 1);
      Lines* to = matrices_of(pipeline).held[held.slot()][band];
      if constexpr (kIsKeyPass) {
        copy_keys_and_values(to, lines);
      } else {
        copy(lines, transfer<kKeyDim, kPack>(to[0], problem.query, site.batch, head_of(site.unit, 0)));
        if constexpr (kIsQueryPass)
          copy(lines, transfer<kValueDim, kPack>(to[1], grads.out, site.batch, head_of(site.unit, 0)));
      }
    }
    close_held();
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
#if PASS == QUERY_PASS
    const Indices lines = lines_of(band);
    StageMetadata& metadata = open_stage();
    Lines& to = matrices_of(pipeline).streamed[stage.slot()][0];
    copy(lines, transfer<kValueDim, kPack>(to, problem.saved_out(), site.batch, head_of(site.unit, 0)));
    for_own_lines(lines, [&](int line, int row) {
      const RowStats* stats = problem.stats.at(site.batch, head_of(site.unit, line), row);
      copy_word_async(shared_address(&metadata.stats[0][line]), &stats->peak);
      copy_word_async(shared_address(&metadata.stats[1][line]), &stats->log_total);
    });
    close_stage();
#endif
  }

  __device__ void send_tile(int repeat, const Found& found) {
    StageMetadata& metadata = open_stage();
    const Indices columns = kIsMarked ? columns_at(found.place) : found.columns;
    Lines* to = matrices_of(pipeline).streamed[stage.slot()];
#if PASS == KEY_PASS
    const int head = site.unit * grads.heads_per_unit + repeat;
    if (!load_by_tma(to, columns, head))
      copy(columns, transfer<kKeyDim, kColumnPack>(to[0], problem.query, site.batch, head),
           transfer<kValueDim, kColumnPack>(to[1], grads.out, site.batch, head));
    for_own_lines(columns, [&](int line, int row) {
      const RowTerms* terms = grads.terms.at(site.batch, head + line % kColumnPack, row);
      copy_word_async(shared_address(&metadata.lse2[line]), &terms->lse2);
      copy_word_async(shared_address(&metadata.delta[line]), &terms->delta);
    });
#else
    if (!load_by_tma(to, columns, key_head)) copy_keys_and_values(to, columns);
#endif
    describe(metadata, found.place);
    close_stage();
  }

  // It comes after the copies, and runs while they do.
  __device__ void describe(StageMetadata& metadata, int place) const {
    if constexpr (kIsCondensed) {
      copy_vectors<sizeof(metadata.bits)>(metadata.bits, plan.bits + i64(place) * kWindowLines);
      if (kNeedsColumns)
        copy_vectors<sizeof(metadata.columns)>(metadata.columns, plan.columns + i64(place) * kTileSize);
    } else {
      const u32 bits = kIsMarked ? uniform(plan.marked.bits_of(piece.segment, place)) : 0;
      if (kIsListed) window().list_bits(metadata, place, thread(), problem.masks, site.batch);
      else if (bits >= plan.kept_bits) window().mark_bits(metadata, place, thread());
      else copy_vectors<sizeof(metadata.bits)>(metadata.bits, plan.bits + i64(bits) * kWindowLines);
      if (kNeedsColumns) window().write_columns(metadata, place, thread());
    }
    window().find_positions(metadata, place, thread());
  }

  // If this warp's lines are consecutive rows, leaves them to TMA, which disturbs the consumers less. In a marked plan
  // they always are, and TMA gives zeros past the last. Of the others, only tall windows have enough to pay for a test.
  __device__ bool load_by_tma(Lines* to, const Indices& indices, int head) const {
    if (!(kIsTall || kIsMarked) || !plan.has_maps) return false;
    const int first_row = uniform(indices.rows[0]);
    if (!kIsMarked && !__all_sync(kWholeWarp, indices.rows[0] - first_row == own_line(0) - first_line)) return false;
    if (is_elected()) {
      Mbarrier& full = state_of(pipeline).stage_ring.full[stage.slot()];
      full.expect_bytes(2 * kWarpLines * kWidth * sizeof(Element));
#pragma unroll
      for (int which = 0; which < 2; which++) {
        const u32 lines = shared_address(to + which) + first_line * Lines::kLineBytes;
#pragma unroll
        for (int panel = 0; panel < Lines::kPanels; panel++)
          tma_load(lines + panel * Lines::kPanelBytes, plan.streamed[which], site.batch, head, first_row,
                   panel * Lines::kPanelWidth, full);
      }
    }
    __syncwarp();
    return true;
  }
  static_assert(!kIsTall || Indices::kCount == 1, "the test looks at one row in each lane");

  __device__ void copy_keys_and_values(Lines* to, const Indices& keys) const {
    copy(keys, transfer<kKeyDim>(to[0], problem.key, site.batch, key_head),
         transfer<kValueDim>(to[1], problem.value, site.batch, key_head));
  }

  __device__ Window window() const { return {plan, piece.segment}; }

  __device__ Indices columns_at(int place) const {
    return indices_of([&](int slot) { return window().column(place, slot); });
  }

  __device__ Found find(int tile) const {
    return kIsMarked ? Found{{}, plan.marked.place_of(piece.segment, tile)} : Found{columns_at(tile), tile};
  }

  __device__ Found find_after(const Found& previous, int tile) const {
    if (!kIsMarked || tile == piece.begin) return find(tile);
    return {{}, plan.marked.place_of(piece.segment, tile, previous.place)};
  }

  // Padding reads row 0; it has no bits, and its results are not stored.
  __device__ Indices lines_of(int band) const {
    return indices_of([&](int row) { return max(window().line(band * kBandLines + row / kPack), 0); });
  }
};
