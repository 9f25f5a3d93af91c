// What a task is, and the copies that bring its lines and tiles to shared memory. A back end says when they are made.
#pragma once
#include "tile/entries.cuh"

// Where a head of each streamed tensor starts.
struct alignas(16) Origins {
  const Element *key_like, *value_like;
};

struct Loader {
  using BandRows = Copier<kTileSize>::Indices;
  using StageRows = Copier<kStageLines>::Indices;

  // What is looked up a step ahead: its tile's place, and its columns unless they follow from that.
  struct Found {
    StageRows columns;
    int place;
  };

  // One step of the stream, ready to be copied.
  struct Step {
    Found found;
    int first_slot, repeat;
  };

  // The steps that have yet to be copied.
  struct Stream {
    int step, repeat;
    Found next;
  };

  const Problem& problem;
  const Gradients& grads;
  const TilePlan& plan;
  const Copier<kTileSize> band_copier;
  const Copier<kStageLines> stage_copier;
  Piece piece;
  Site site;
  u32 batch_head;
  int key_head;

  __device__ Loader(const Problem& problem, const Gradients& grads, const TilePlan& plan, int warp)
      : problem(problem), grads(grads), plan(plan), band_copier(warp), stage_copier(warp) {}

  __device__ int heads_per_unit() const { return !kIsKeyPass ? kPack : kIsGrouped ? grads.heads_per_unit : 1; }
  __device__ int repeats() const { return kIsKeyPass && !kIsListed ? heads_per_unit() : 1; }
  __device__ int steps() const { return (piece.end - piece.begin) * kParts * repeats(); }
  __device__ Window window() const { return {plan, piece.segment}; }

  // False for a spare piece.
  __device__ bool start_task(u32 number) {
    const bool in_tail = number >= plan.first_tail_task;
    const u32 tail_task = number - plan.first_tail_task;
    Schedule order = plan.schedule;
    if (kRelays && number >= plan.first_closing_task) order.interleave = plan.closing_interleave;
    u32 item;
    order.locate(in_tail ? plan.first_tail_task + tail_task / plan.tail_splits : number, plan.piece_count, item,
                 batch_head);
    piece =
        kRelays ? Piece{int(item), 0, plan.marked.tiles_before(item, plan.marked.words), kWhole} : plan.pieces[item];
    if (uniform(piece.segment) == kNoSegment) return false;
    if (in_tail) {
      const u32 length = piece.end - piece.begin, step = tail_task % plan.tail_splits;
      const int begin = piece.begin + length * step / plan.tail_splits,
                end = piece.begin + length * (step + 1) / plan.tail_splits;
      piece = {piece.segment, begin, end, int(tail_task)};
    }
    if (const u32 batches = plan.sharing_batches; kHasBias)
      batch_head = batch_head % batches * plan.schedule.units_per_pattern.value + batch_head / batches;
    site = plan.schedule.site(piece.segment / plan.windows_per_pattern, batch_head, 0);
    key_head = site.unit * heads_per_unit() / problem.heads_per_key;
    if (kIsMarked && kHasMasks && problem.masks.is_causal)
      piece = window().within_reach(piece, problem.masks.reach(site.batch));
    return true;
  }

  __device__ void write(Task& task) const {
    task.piece = piece, task.batch = site.batch, task.unit = site.unit, task.batch_head = batch_head,
    task.repeats = repeats();
  }

  // As much of a started task as its stream needs, given its `Origins`.
  __device__ void resume(const Task& task) { piece = task.piece, site = {task.batch, task.unit}, key_head = 0; }

  // Padding reads row 0; it has no bits, and its results are not stored.
  __device__ BandRows rows_of(int band) const {
    return band_copier.indices_of([&](int row) { return max(window().line(band * kBandLines + row / kPack), 0); });
  }

  __device__ const View<const Element>& held_key_like() const { return kIsKeyPass ? problem.key : problem.query; }
  __device__ const View<const Element>& held_value_like() const { return kIsKeyPass ? problem.value : grads.out; }
  __device__ int first_held_head() const { return kIsKeyPass ? key_head : head_of(site.unit, 0); }

  template <int kDim, typename Scalar>
  __device__ auto band_transfer(Matrix<kDim, kTileSize>& to, const View<Scalar>& from) const {
    return band_copier.transfer<kPack>(to, from, site.batch, first_held_head());
  }

  template <int kDim, typename Scalar>
  __device__ void copy_band(Matrix<kDim, kTileSize>& to, const View<Scalar>& from, const BandRows& rows) const {
    band_copier.copy(rows, true, band_transfer(to, from));
  }

  __device__ Stream start_stream(int part = 0) const {
    const int first = kRelays ? piece.end - 1 - window().postponed(piece) : piece.begin * kParts;
    return {first, 0, piece.begin < piece.end ? find(first + part) : Found{}};
  }

  // Moves on by kSteps, and gives number `part` of them. The others are for other warps.
  template <int kSteps = 1>
  __device__ Step take_step(Stream& stream, int part = 0) const {
    static_assert(kParts % kSteps == 0, "the steps that are taken together belong to one tile");
    if (kRelays) return take_step_back(stream);
    const int first = piece.begin * kParts;
    const int following = stream.step + kSteps < piece.end * kParts ? stream.step + kSteps : first;
    const Found found = {stream.next.columns, kIsMarked ? stream.next.place : tile_at(stream.step)};
    const Step step = {found, first_slot_at(stream.step + part), stream.repeat};
    stream = {following, stream.repeat + (following == first), find_after(found, following, part)};
    return step;
  }

  __device__ StageRows columns_of(const Step& step) const {
    return kIsMarked ? columns_at(step.found.place, step.first_slot) : step.found.columns;
  }

  __device__ int streamed_head(const Step& step) const {
    return kIsKeyPass ? site.unit * grads.heads_per_unit + step.repeat : key_head;
  }

  __device__ const View<const Element>& streamed_key_like() const { return kIsKeyPass ? problem.query : problem.key; }
  __device__ const View<const Element>& streamed_value_like() const { return kIsKeyPass ? grads.out : problem.value; }

  __device__ Origins origins_of(int head) const {
    return {streamed_key_like().at(site.batch, head), streamed_value_like().at(site.batch, head)};
  }

  __device__ void copy_lines(StreamedLines& to, const StageRows& columns, int head) const {
    copy_lines(to, columns, streamed_key_like(), streamed_value_like(), site.batch, head, true);
  }

  // Of the head that lies `heads_on` past the `origins`.
  __device__ void copy_lines(StreamedLines& to, const StageRows& columns, const Origins& origins, int heads_on,
                             bool exist) const {
    View<const Element> key_like = streamed_key_like(), value_like = streamed_value_like();
    key_like.data = origins.key_like, value_like.data = origins.value_like;
    copy_lines(to, columns, key_like, value_like, 0, heads_on, exist);
  }

  __device__ void send_entries(StageMetadata& metadata, const TileEntries& entries, int streamed_head) const {
#if HAS_BIAS
    const HeadRows<const float> bias(problem.bias, site.batch, kIsKeyPass ? streamed_head : site.unit, 0);
    entries.send(metadata.entries, window(), bias, kIsQueryPass && grads.bias.data);
#endif
  }

  // The number of a marked tile's bits.
  __device__ u32 bits_of(const Step& step) const {
    return kIsMarked ? uniform(plan.marked.bits_of(piece.segment, step.found.place)) : kAllBits;
  }

  // It comes after the lines' copies, and runs while they do.
  __device__ void describe(StageMetadata& metadata, int place, u32 bits, const StageRows& columns, int head) const {
#if PASS == KEY_PASS
    stage_copier.for_own_lines(columns, [&](int line, int row) {
      const RowTerms* terms = grads.terms.at(site.batch, head + line % kColumnPack, row);
      copy_word_async(shared_address(&metadata.lse2[line]), &terms->lse2);
      copy_word_async(shared_address(&metadata.delta[line]), &terms->delta);
    });
#endif
#if HAS_DROPOUT
    stage_copier.for_own_lines(columns, [&](int line, int row) {
      const int slice = site.batch * problem.heads + head + line % kColumnPack;
      metadata.dropout_words[line] = kIsKeyPass ? problem.dropout.row_word(slice, row) : problem.dropout.key_word(row);
    });
#endif
    if constexpr (kIsCondensed) {
      copy_array<kWindowLines * sizeof(u64)>(metadata.bits, plan.bits + i64(place) * kWindowLines);
      if (kNeedsColumns) copy_array<sizeof(metadata.columns)>(metadata.columns, plan.columns + i64(place) * kTileSize);
    } else {
      if (kIsListed) window().list_bits(metadata, place, copy_thread(), problem.masks, site.batch);
      else if (bits == kAllBits) window().fill_bits(metadata, copy_thread());
      else if (bits >= plan.kept_bits) window().mark_bits(metadata, place, copy_thread());
      else copy_array<kWindowLines * sizeof(u64)>(metadata.bits, plan.bits + i64(bits) * kWindowLines);
      if (kNeedsColumns) window().write_columns(metadata, place, copy_thread());
    }
    if (!kListsThinTiles) send_entries(metadata, {plan, place}, head);  // or else that has been done
  }

 private:
  __device__ void copy_lines(StreamedLines& to, const StageRows& columns, const View<const Element>& key_like,
                             const View<const Element>& value_like, int batch, int head, bool exist) const {
    const auto transfer = [&](auto& matrix, const View<const Element>& from) {
      return stage_copier.transfer<kColumnPack>(matrix, from, batch, head);
    };
    const auto first = transfer(to.key_like(), key_like);
    if constexpr (kValueIsKey) stage_copier.copy(columns, exist, first);
    else stage_copier.copy(columns, exist, first, transfer(to.value_like(), value_like));
  }

  // A relay takes each tile for every head. It goes backwards, and with SLIDES round from the first tile to the last.
  __device__ Step take_step_back(Stream& stream) const {
    const Step step = {stream.next, 0, stream.repeat};
    if (++stream.repeat < repeats()) return step;
    const bool wraps = stream.step == piece.begin;
    if (wraps && !kSlides) return step;
    const int tile = (wraps ? piece.end : stream.step) - 1;
    stream = {tile, 0, {{}, plan.marked.place_before(piece.segment, tile, wraps ? 0 : step.found.place)}};
    return step;
  }

  __device__ StageRows columns_at(int place, int first_slot) const {
    return stage_copier.indices_of([&](int line) { return window().column(place, first_slot + line); });
  }

  __device__ Found find(int step) const {
    if (kIsMarked) return {{}, plan.marked.place_of(piece.segment, tile_at(step))};
    return {columns_at(tile_at(step), first_slot_at(step)), tile_at(step)};
  }

  __device__ Found find_after(const Found& previous, int step, int part) const {
    if (!kIsMarked || step == piece.begin * kParts) return find(step + part);
    if (first_slot_at(step) > 0) return previous;
    return {{}, plan.marked.place_of(piece.segment, tile_at(step), previous.place)};
  }
};
