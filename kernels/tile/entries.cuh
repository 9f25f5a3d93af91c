// What a loader sends with a stage, so that its cells find their bias.
#pragma once
#include "tile/window.cuh"

// A thin tile has its few values fetched, for which its consumers would wait as long as for a full one's. Any other
// gets what they need to load their own.
class TileEntries {
  static constexpr int kRounds = ceil_div(kThinEntries, kCopyThreads);

  const int place;
  int positions[kRounds];

 public:
  // It starts loads, and is meant to come well before `send`.
  __device__ TileEntries(const TilePlan& plan, int place) : place(place) {
#pragma unroll
    for (int round = 0; kListsThinTiles && round < kRounds; round++)
      positions[round] = __ldg(plan.positions.thin[place].positions + own_entry(round));
  }

  __device__ void send(StageEntries& to, const Window& window, const HeadRows<const float>& bias, bool learns) const {
    const Positions& from = window.plan.positions;
    if constexpr (kListsThinTiles) {
      copy_array<sizeof(to.thin_starts)>(to.thin_starts, from.thin[place].starts);
      if (uniform(positions[0]) != ThinTile::kThick) {
#pragma unroll
        for (int round = 0; round < kRounds; round++)
          if (positions[round] != ThinTile::kSpare)
            copy_word_async(shared_address(to.thin.bias + own_entry(round)), bias[positions[round]]);
        if (learns) copy_array<sizeof(to.thin.positions)>(to.thin.positions, from.thin[place].positions);
        return;
      }
    }
    if (!kIsCondensed) window.find_entries(to, place, copy_thread());
    else if (kFindsByColumn) copy_own(to.by_column, from.by_column);
    else copy_own(to.first, from.first);
  }

 private:
  __device__ static int own_entry(int round) { return (round * kCopyThreads + copy_thread()) % kThinEntries; }

  template <typename Item, int kCount>
  __device__ void copy_own(Item (&to)[kCount], const Item* of_all_tiles) const {
    copy_array<sizeof(to)>(to, of_all_tiles + i64(place) * kCount);
  }
};
