// The producer warps of a pipeline: they draw tasks and keep the consumers' buffers full.
#pragma once
#include "tile/sm90/pipeline.cuh"

class Producer {
  static constexpr int kWarpLines = kTileSize / kProducerWarps;  // each warp copies this many lines of every matrix
  static constexpr int kLinesAtOnce = kWarpSize / Lines::kLineVectors;
  static constexpr int kRounds = kWarpLines / kLinesAtOnce;
  static constexpr int kPreludes = kIsQueryPass ? kBands : 0;

  // The tensor rows that this warp's lines come from. The lanes that copy a line together hold a round's row each.
  struct Indices {
    static constexpr int kCount = ceil_div(kRounds, Lines::kLineVectors);
    int rows[kCount];
  };

  const Problem& problem;
  const Gradients& grads;
  const TilePlan& plan;
  const int pipeline, first_line;
  Cursor<kStages> stage;
  Cursor<kHeldStages> held;
  Cursor<kTaskSlots> task_slot;
  Piece piece;
  Site site;
  int key_head;

 public:
  __device__ Producer(const Problem& problem, const Gradients& grads, const TilePlan& plan, int warp)
      : problem(problem),
        grads(grads),
        plan(plan),
        pipeline(warp / kProducerWarps),
        first_line(warp % kProducerWarps * kWarpLines) {}

  __device__ void run() {
    if (pipeline >= kPipelines) return;
    u32 task = pipeline * gridDim.x + blockIdx.x;
    for (int round = 0; task < plan.task_count; round++) {
      // Every task draws one more, early, so that its wait hides in the task's own. The last draw wraps to 0.
      const u32 drawn = is_leader() ? atomicInc(plan.tasks_drawn, plan.task_count - 1) : 0;
      start_task(task);
      u32& mailbox = state_of(pipeline).drawn[round % 2];
      if (is_leader()) mailbox = drawn;
      send_task();
      sync_threads(kFirstProducerBarrier + pipeline, kProducerThreads);
      task = kPipelines * gridDim.x + uniform(mailbox);
    }
    if (is_leader()) state_of(pipeline).tasks[task_slot.slot].piece.segment = -1;
    open_held();
    close_held();
    wait_for_own_copies();
  }

 private:
  // Opaque, because a producer has no registers to keep every address that follows from its thread number.
  __device__ static u32 thread() { return u32(opaque(threadIdx.x)) % kProducerThreads; }
  __device__ bool is_leader() const { return thread() == 0; }
  __device__ int repeats() const { return kIsKeyPass && kIsGrouped ? grads.heads_per_unit : 1; }

  __device__ void start_task(u32 number) {
    const bool in_tail = number >= plan.first_tail_task;
    const u32 tail_task = number - plan.first_tail_task;
    u32 item, batch_head;
    plan.schedule.locate(in_tail ? plan.first_tail_task + tail_task / plan.tail_splits : number, plan.piece_count, item,
                         batch_head);
    piece = plan.pieces[item];
    if (in_tail) {
      const u32 length = piece.end - piece.begin, step = tail_task % plan.tail_splits;
      const int begin = piece.begin + length * step / plan.tail_splits,
                end = piece.begin + length * (step + 1) / plan.tail_splits;
      piece = {piece.segment, begin, end, int(tail_task)};
    }
    site = plan.schedule.site(piece.segment / plan.windows_per_pattern, batch_head, 0);
    key_head = site.unit * kPack * repeats() / problem.heads_per_key;
    if (!is_leader()) return;
    Task& task = state_of(pipeline).tasks[task_slot.slot];
    task.piece = piece, task.batch = site.batch, task.unit = site.unit, task.batch_head = batch_head,
    task.repeats = repeats();
  }

  // With one held buffer, which the last task gives up late, the stream starts ahead of the held lines.
  __device__ void send_task() {
    const int messages = kPreludes + (piece.end - piece.begin) * repeats();
    const int ahead = kHeldStages == 1 ? min(messages, kStages - 1) : 0;
    int tile = piece.begin, repeat = 0;
    Indices next = tile < piece.end ? columns_of(tile) : Indices{};
#pragma unroll 1
    for (int message = 0;; message++) {
      if (message == ahead) send_held();
      if (message == messages) break;
      if (message < kPreludes) {
        send_outputs(message);
        continue;
      }
      const Indices columns = next;
      const int following = tile + 1 < piece.end ? tile + 1 : piece.begin;
      next = columns_of(following);
      send_tile(tile, repeat, columns);
      repeat += following == piece.begin;
      tile = following;
    }
  }

  __device__ void open_held() {
    state_of(pipeline).held_ring.empty[held.slot].wait(held.parity ^ 1);
    if (is_leader()) state_of(pipeline).held_ring.full[held.slot].arrive();
  }

  __device__ void close_held() {
    state_of(pipeline).held_ring.full[held.slot].arrive_after_copies();
    held.advance(), task_slot.advance();
  }

  __device__ void send_held() {
    Indices next = lines_of(0);
    open_held();
    for (int line = thread(); line < kWindowLines; line += kProducerThreads)
      copy_word_async(shared_address(&state_of(pipeline).tasks[task_slot.slot].lines[line]), window_lines() + line);
#pragma unroll 1
    for (int band = 0; band < kBands; band++) {
      const Indices lines = next;
      if (band + 1 < kBands) next = lines_of(band + 1);
      Lines* to = matrices_of(pipeline).held[held.slot][band];
      if constexpr (kIsKeyPass) {
        copy_keys_and_values(to, lines);
      } else {
        copy(lines, transfer<kKeyDim, kPack>(to[0], problem.query, head_of(site.unit, 0)));
        if constexpr (kIsQueryPass) copy(lines, transfer<kValueDim, kPack>(to[1], grads.out, head_of(site.unit, 0)));
      }
    }
    close_held();
  }

  __device__ StageMetadata& open_stage() const {
    state_of(pipeline).stage_ring.empty[stage.slot].wait(stage.parity ^ 1);
    return state_of(pipeline).stages[stage.slot];
  }

  __device__ void close_stage() {
    state_of(pipeline).stage_ring.full[stage.slot].arrive_after_copies();
    stage.advance();
  }

  __device__ void send_outputs(int band) {
#if PASS == QUERY_PASS
    const Indices lines = lines_of(band);
    StageMetadata& metadata = open_stage();
    Lines& to = matrices_of(pipeline).streamed[stage.slot][0];
    copy(lines, transfer<kValueDim, kPack>(to, problem.saved_out(), head_of(site.unit, 0)));
    for_own_lines(lines, [&](int line, int row) {
      const RowStats* stats = problem.stats.at(site.batch, head_of(site.unit, line), row);
      copy_word_async(shared_address(&metadata.stats[0][line]), &stats->peak);
      copy_word_async(shared_address(&metadata.stats[1][line]), &stats->log_total);
    });
    close_stage();
#endif
  }

  __device__ void send_tile(int tile, int repeat, const Indices& columns) {
    StageMetadata& metadata = open_stage();
    Lines* to = matrices_of(pipeline).streamed[stage.slot];
#if PASS == KEY_PASS
    const int head = site.unit * grads.heads_per_unit + repeat;
    if (!load_by_tma(to, columns, head))
      copy(columns, transfer<kKeyDim>(to[0], problem.query, head), transfer<kValueDim>(to[1], grads.out, head));
    for_own_lines(columns, [&](int line, int row) {
      const RowTerms* terms = grads.terms.at(site.batch, head, row);
      copy_word_async(shared_address(&metadata.lse2[line]), &terms->lse2);
      copy_word_async(shared_address(&metadata.delta[line]), &terms->delta);
    });
#else
    if (!load_by_tma(to, columns, key_head)) copy_keys_and_values(to, columns);
#endif
    copy_vectors<sizeof(metadata.bits)>(metadata.bits, plan.bits + i64(tile) * kWindowLines);
    if constexpr (kNeedsColumns)
      copy_vectors<kTileSize * sizeof(int)>(metadata.columns, plan.columns + i64(tile) * kTileSize);
    close_stage();
  }

  // If this warp's lines are consecutive rows, leaves them to TMA, which disturbs the consumers less.
  // Only tall windows have enough such runs to pay for the test.
  __device__ bool load_by_tma(Lines* to, const Indices& indices, int head) const {
    if (!kIsTall || !plan.has_maps) return false;
    const int first_row = uniform(indices.rows[0]);
    if (!__all_sync(kWholeWarp, indices.rows[0] - first_row == own_line(0) - first_line)) return false;
    if (is_elected()) {
      Mbarrier& full = state_of(pipeline).stage_ring.full[stage.slot];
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
  static_assert(!kIsTall || (Indices::kCount == 1 && kWarpLines == 16), "a box is a warp's 16 lines");

  __device__ void copy_keys_and_values(Lines* to, const Indices& keys) const {
    copy(keys, transfer<kKeyDim>(to[0], problem.key, key_head), transfer<kValueDim>(to[1], problem.value, key_head));
  }

  __device__ const int* window_lines() const { return plan.lines + i64(piece.segment) * kWindowLines; }
  __device__ static int own_vector() { return thread() % Lines::kLineVectors; }
  __device__ static int line_in_round() { return thread() % kWarpSize / Lines::kLineVectors; }

  // The line whose row this lane holds in `Indices::rows[i]`.
  __device__ int own_line(int i) const {
    const int round = u32(i * Lines::kLineVectors + own_vector()) % kRounds;
    return first_line + round * kLinesAtOnce + line_in_round();
  }

  __device__ Indices columns_of(int tile) const {
    Indices indices;
#pragma unroll
    for (int i = 0; i < Indices::kCount; i++)
      indices.rows[i] = __ldg(plan.columns + i64(tile) * kTileSize + own_line(i));
    return indices;
  }

  // Padding reads row 0; it has no bits, and its results are not stored.
  __device__ Indices lines_of(int band) const {
    Indices indices;
#pragma unroll
    for (int i = 0; i < Indices::kCount; i++)
      indices.rows[i] = max(__ldg(window_lines() + band * kBandLines + own_line(i) / kPack), 0);
    return indices;
  }

  template <typename Visit>
  __device__ void for_own_lines(const Indices& indices, Visit visit) const {
#pragma unroll
    for (int i = 0; i < Indices::kCount; i++)
      if (own_vector() < kRounds) visit(own_line(i), indices.rows[i]);
  }

  template <int kBytes>
  __device__ void copy_vectors(void* to, const void* from) const {
#pragma unroll
    for (int first = 0; first < kBytes; first += kProducerThreads * kVectorBytes) {
      const int byte = first + thread() * kVectorBytes;
      if (byte < kBytes) copy_vector_async(shared_address(to) + byte, static_cast<const char*>(from) + byte);
    }
  }

  // One matrix to gather. Its line `l` comes from head `first_head + l % kHeads`.
  template <int kDim, int kHeads, typename Scalar>
  struct Transfer {
    const HeadRows<Scalar> rows;
    const i64 head_stride;
    const u32 target;
    const int first_line;

    __device__ void copy_line(int done, int row) const {
      const Scalar* source = rows[row] + (kHeads > kLinesAtOnce ? opaque(first_line + done) % kHeads * head_stride : 0);
      // Moving down by fewer than 8 lines changes the swizzle by just those bits.
      const u32 line = (target ^ done % 8 * kVectorBytes) + done * Lines::kLineBytes;
#pragma unroll
      for (int panel = 0; panel < Lines::kPanels; panel++) {
        const bool present = kDim == kWidth || panel * Lines::kPanelWidth + own_vector() * kVector < kDim;
        copy_vector_async(line + panel * Lines::kPanelBytes, source + panel * Lines::kPanelWidth, present);
      }
    }
  };

  template <int kDim, int kHeads = 1, typename Scalar>
  __device__ Transfer<kDim, kHeads, Scalar> transfer(Lines& to, const View<Scalar>& from, int first_head) const {
    const u32 lane_line = line_in_round();
    return {{from, site.batch, first_head + int(lane_line % kHeads), own_vector() * kVector},
            from.head_stride,
            shared_address(&to) + first_line * Lines::kLineBytes + Lines::place(lane_line, own_vector()),
            first_line};
  }

  template <typename... Transfers>
  __device__ static void copy(const Indices& indices, const Transfers&... transfers) {
#pragma unroll
    for (int round = 0; round < kRounds; round++) {
      const int row = __shfl_sync(kWholeWarp, indices.rows[round / Lines::kLineVectors], round, Lines::kLineVectors);
      (transfers.copy_line(round * kLinesAtOnce, row), ...);
    }
  }
};
