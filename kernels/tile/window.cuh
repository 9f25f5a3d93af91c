// What a plan for a compact pattern leaves to the kernels: a window's lines, and a tile's columns, bits and positions.
#pragma once
#include "tile/copier.cuh"

// A tile's `place` is where it stands on the grid of a marked plan, and its own number in any other.
struct Window {
  const TilePlan& plan;
  const int window;

  __device__ int pattern() const { return u32(window) / plan.windows_per_pattern; }
  __device__ int first_line() const { return u32(window) % plan.windows_per_pattern * kWindowLines; }

  // -1 is padding.
  __device__ int line(int i) const {
    if (kIsCondensed) return __ldca(plan.lines + i64(window) * kWindowLines + i);  // `__ldg` may sink past a wait
    return u32(first_line()) + i < (kIsKeyPass ? plan.runs.keys : plan.runs.rows) ? first_line() + i : -1;
  }

  // The row that a listed plan gives to some of a tile's columns, one for each packed head. -1 is padding.
  __device__ int listed_row(int place, int i) const { return __ldg(plan.columns + i64(place) * kListedRows + i); }

  // Slots without a column get some other, and have no bits.
  __device__ int column(int place, int slot) const {
    if (kIsCondensed) return __ldg(plan.columns + i64(place) * kTileSize + slot);
    if (kIsListed) return max(listed_row(place, slot / kColumnPack), 0);
    return min(place * kTileSize + slot, (kIsKeyPass ? plan.runs.rows : plan.runs.keys) - 1);
  }

  // The marked tiles of `piece` that are not wholly hidden, when no key may lie more than `reach` past its row.
  __device__ Piece within_reach(Piece piece, int reach) const {
    const i64 edge = kIsKeyPass ? i64(first_line()) - reach : i64(first_line()) + reach + kWindowLines + kTileSize - 1;
    const int tile = plan.marked.tile_from(window, max(edge, 0ll) / kTileSize);
    (kIsKeyPass ? piece.begin : piece.end) = min(max(tile, piece.begin), piece.end);
    return piece;
  }

  // How many of its last tiles a relay leaves to the end. It starts whole periods before the grid's last place, if it
  // has a tile there.
  __device__ int postponed(const Piece& piece) const {
    if (!kSlides || piece.begin == piece.end) return 0;
    const u32 later_places = u32(plan.query_sums.rows) / kTileSize - 1 - plan.marked.place_of(window, piece.end - 1);
    const int tiles = (plan.period.value - later_places % plan.period) % plan.period;
    return tiles < piece.end - piece.begin ? tiles : 0;
  }

  // The loader's threads call these together, to fill in what the consumers need to know of a tile.
  __device__ void mark_bits(StageMetadata& metadata, int place, int thread) const {
    share_out<kWindowLines>(
        thread, [&](u32 i) { find_bits(metadata.bits, plan.runs, pattern(), first_line(), place, i, kIsKeyPass); });
  }

  // For a full tile. Stores are quicker than a copy, for which the whole GPU would ask the same few lines of L2.
  __device__ static void fill_bits(StageMetadata& metadata, int thread) {
    share_out<kWindowLines>(thread, [&](u32 i) { metadata.bits[i] = ~0ull; });
  }

  // A listed row has every key of the window, but for those that the masks hide.
  __device__ void list_bits(StageMetadata& metadata, int place, int thread, const Masks& masks, int batch) const {
    share_out<kWindowLines>(thread, [&](u32 i) {
      const int key = line(i), reach = kHasMasks ? masks.reach(batch) : kAnyReach;
      u64 bits = 0;
#pragma unroll 1
      for (int own = 0; own < kListedRows; own++) {
        const int row = listed_row(place, own);
        if (row >= 0 && key - row <= reach) bits |= lowest_bits(kColumnPack) << own * kColumnPack;
      }
      metadata.bits[i] = key >= 0 && (!kHasMasks || masks.keeps_key(batch, key)) ? bits : 0;
    });
  }

  __device__ void write_columns(StageMetadata& metadata, int place, int thread) const {
    share_out<kTileSize>(thread, [&](u32 slot) { metadata.columns[slot] = column(place, slot); });
  }

  __device__ void find_entries(StageEntries& entries, int place, int thread) const {
    share_out<kWindowLines>(thread, [&](u32 i) {
      const RowRuns runs = row_runs(place, i);
      const u32 first = runs.first < runs.end ? runs.position(first_key(place, i)) : 0;
      if constexpr (kIsKeyPass) {
        const u64 bits = runs.word(first_key(place, i));
        ColumnWord* const words = entries.by_column + i / kTileSize * 2 * kTileSize + i % kTileSize;
        words[0] = {u32(bits), first}, words[kTileSize] = {u32(bits >> kWordKeys), first + __popc(u32(bits))};
      } else {
        entries.first[i] = first;
      }
    });
  }

 private:
  // The compiler must see that whole warps loop together, and in the key pass that they visit together.
  template <int kCount, typename Visit>
  __device__ static void share_out(int thread, Visit visit) {
#pragma unroll 1
    for (u32 first = 0; first < kCount; first += kCopyThreads) {
      const u32 i = first + thread;
      if (kCount % kCopyThreads == 0 || (kIsKeyPass ? uniform(i) : i) < kCount) visit(i);
      __syncwarp();
    }
  }

  // Each row of a tile, and the first of its 64 keys. In the key pass a row is a column, once for each band.
  __device__ RowRuns row_runs(int place, u32 i) const {
    return {plan.runs, pattern(), kIsKeyPass ? place * kTileSize + int(i % kTileSize) : line(i)};
  }

  __device__ int first_key(int place, u32 i) const {
    return kIsKeyPass ? first_line() + i / kTileSize * kTileSize : column(place, 0);
  }
};
