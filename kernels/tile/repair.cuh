// Redoes a warp's 16 rows entry by entry, when tensor cores cannot be trusted with them.
//
// A tile multiplies hidden entries by zero, so a NaN or Inf in one line reaches rows that do not list it. And the tile
// kernels fold a row's peak into one multiply-add, which rounds too coarsely for huge scores. Both show in the results.
#pragma once
#include "tile/sm90/consumer.cuh"

constexpr float kLargestTrustedPeak = 4096;

__device__ inline bool is_trusted(float peak) { return fabsf(peak) <= kLargestTrustedPeak || peak == -infinity(); }

// Adds a line's entries in one tile. The whole warp calls them.
template <typename Row>
__device__ inline void add_condensed(Row& sums, const TilePlan& plan, i64 tile, int window_line) {
  const i64 word = tile * kWindowLines + window_line;
  const int* position = kNeedsPositions ? plan.positions + plan.first_positions[word] : nullptr;
#pragma unroll 1
  for (u64 bits = plan.bits[word]; __any_sync(kWholeWarp, bits != 0); bits &= bits - 1) {
    Entry entry[1] = {{0, 0, bits != 0}};
    if (bits) entry[0].other = plan.columns[tile * kTileSize + __ffsll(bits) - 1];
    if (bits && kNeedsPositions) entry[0].position = *position++;
    sums.add(entry);
  }
}

template <typename Row>
__device__ inline void add_marked(Row& sums, const MarkedWindow& window, int tile, int line) {
  const int first = window.plan.marked.place_of(window.window, tile) * kTileSize;
#pragma unroll 1
  for (int slot = 0; slot < kTileSize; slot++) {
    const int other = first + slot, key = kIsKeyPass ? line : other;
    const RowRuns runs(window.plan.runs, window.pattern(), line < 0 ? -1 : kIsKeyPass ? other : line);
    const bool listed = runs.lists(key);
    const Entry entry[1] = {{listed ? other : 0, listed && kNeedsPositions ? int(runs.position(key)) : 0, listed}};
    if (__any_sync(kWholeWarp, listed)) sums.add(entry);
  }
}

// `make_row(site)` builds one of the structs of common/rows.cuh.
template <typename MakeRow>
__device__ inline void repair_rows(const TilePlan& plan, const Consumer& consumer, MakeRow make_row) {
  const Piece& piece = consumer.task().piece;
  consumer.for_each_row([&](int row) {
    const Site site = consumer.site(row);
    auto sums = make_row(Site{site.batch, site.unit, max(site.line, 0)});
#pragma unroll 1
    for (i64 tile = uniform(piece.begin); tile < uniform(piece.end); tile++) {
      if (kReadsRuns) add_marked(sums, MarkedWindow{plan, piece.segment}, tile, site.line);
      else add_condensed(sums, plan, tile, consumer.window_line(row));
    }
    if (site.line >= 0 && piece.split == kWhole) sums.store();
    if (site.line >= 0 && piece.split != kWhole) sums.store_split(consumer.own_split(plan, row));
  });
}
