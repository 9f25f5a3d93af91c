// Redoes a warp's 16 rows entry by entry, when tensor cores cannot be trusted with them.
//
// A tile multiplies hidden entries by zero, so a NaN or Inf in one line reaches rows that do not list it. That shows in
// the results, as does a peak that is not trusted.
#pragma once
#include "tile/back_end.cuh"

// Whether this warp's rows must be redone, given what each thread has found. Roles that share its channels decide
// together.
__device__ inline bool needs_repair(const Consumer& consumer, bool is_sound) {
  return kShares > 1 ? uniform(consumer.sync_any(!is_sound)) : __any_sync(kWholeWarp, !is_sound);
}

// Each adds a line's entries in one tile. The whole warp calls them.
template <typename Row>
__device__ inline void add_condensed(Row& sums, const Window& window, i64 tile, int window_line) {
  u64 bits = window.plan.bits[tile * kWindowLines + window_line];
#pragma unroll 1
  for (int rank = 0; __any_sync(kWholeWarp, bits != 0); bits &= bits - 1, rank++) {
    const int slot = __ffsll(bits) - 1;
    const int position =
        kHasBias && bits ? window.plan.positions.of_cell(tile, kWindowLines, window_line, slot, rank) : 0;
    const Entry entry[1] = {{bits ? window.column(tile, slot) : 0, position, bits != 0}};
    sums.add(entry);
  }
}

template <typename Row>
__device__ inline void add_marked(Row& sums, const Window& window, int tile, int line) {
  const int first = window.plan.marked.place_of(window.window, tile) * kTileSize;
#pragma unroll 1
  for (int slot = 0; slot < kTileSize; slot++) {
    const int other = first + slot, key = kIsKeyPass ? line : other;
    const RowRuns runs(window.plan.runs, window.pattern(), line < 0 ? -1 : kIsKeyPass ? other : line);
    const bool listed = runs.lists(key);
    const Entry entry[1] = {{listed ? other : 0, listed && kHasBias ? int(runs.position(key)) : 0, listed}};
    if (__any_sync(kWholeWarp, listed)) sums.add(entry);
  }
}

template <typename Row>
__device__ inline void add_listed(Row& sums, const Window& window, int tile) {
#pragma unroll 1
  for (int i = 0; i < kListedRows; i++) {
    const int row = window.listed_row(tile, i);
    const Entry entry[1] = {{max(row, 0), 0, row >= 0}};
    sums.add(entry);
  }
}

// `make_row(site)` builds one of the structs of common/rows.cuh, and `finish(sums, row)` gets it with all its entries.
template <typename MakeRow, typename Finish>
__device__ inline void redo_rows(const TilePlan& plan, const Consumer& consumer, MakeRow make_row, Finish finish) {
  if (consumer.role > 0) return;
  const Piece& piece = consumer.task().piece;
  consumer.for_each_row([&](int row) {
    const Site site = consumer.site(row);
    auto sums = make_row(Site{site.batch, site.unit, max(site.line, 0)});
#pragma unroll 1
    for (i64 tile = uniform(piece.begin); tile < uniform(piece.end); tile++) {
      const Window window = {plan, piece.segment};
      if (kIsMarked) add_marked(sums, window, tile, site.line);
      else if (kIsListed) add_listed(sums, window, tile);
      else add_condensed(sums, window, tile, consumer.window_line(row));
    }
    if constexpr (kIsQueryPass) sums.flush();
    if (site.line >= 0) finish(sums, row);
  });
}

template <typename MakeRow>
__device__ inline void repair_rows(const TilePlan& plan, const Consumer& consumer, MakeRow make_row) {
  redo_rows(plan, consumer, make_row, [&](const decltype(make_row(Site{}))& sums, int row) {
    if (consumer.task().piece.split == kWhole) sums.store();
    else sums.store_split(consumer.own_split(plan, row));
  });
}
