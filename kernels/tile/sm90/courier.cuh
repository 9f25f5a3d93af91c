// With RELAYS, two spare warps take turns to add a tile's parcels of query gradients to their float32 sums.
//
// The sums of a tile's rows pass from window to window in the order of the keys, so they repeat exactly. A word of
// progress counts the squares of 64 keys that have been added. Tasks are drawn in that same order, and only by blocks
// that are running, so a task never waits for one that cannot start.
//
// Neighbouring windows should reach a tile after equally many steps. Sooner, and the later one waits; much later, and
// the sums have left L2. So they start from the same tile: their last, or in a sliding band one in every `period`.
#pragma once
#include "tile/sm90/pipeline.cuh"
#include "tile/window.cuh"

#if RELAYS
class Courier {
  const TilePlan& plan;
  const u32 number;
  PipelineState& state = state_of(0);
  u32 sent = 0;  // tiles, by either courier

 public:
  __device__ Courier(const TilePlan& plan, int number) : plan(plan), number(number) {}

  __device__ void run() {
    Cursor<kHeldStages> held;
    for (Cursor<kTaskSlots> slot;; held.advance(), slot.advance()) {
      state.held_ring.full[held.slot()].wait(held.parity());
      const Task& task = state.tasks[slot.slot()];
      const Piece piece = task.piece;
      const int batch = task.batch, heads = task.repeats, first_head = task.unit * heads;
      if (piece.segment == kNoSegment) return;
      arrive_after_stores(state.held_ring.empty[held.slot()]);
      const Window window = {plan, piece.segment};
#pragma unroll 1
      for (int begin = piece.begin, end = piece.end - window.postponed(piece); begin < end;
           begin = end, end = piece.end)
        deliver_tiles(window, begin, end, batch, first_head, heads);
    }
  }

 private:
  // A word of the window's marks; and, for the rows at this lane's place in it, the squares around the window's keys.
  struct Turns {
    u32 listed;
    MarkedTiles::Word squares;
  };

  __device__ Turns look_up(const Window& window, int word) const {
    const int places = plan.query_sums.rows / kTileSize, place = min(word * kWordTiles + lane_in_warp(), places - 1);
    return {plan.marked.at(window.window, place).listed,
            plan.squares.word_at(window.pattern() * places + place, window.first_line() / kTileSize)};
  }

  // Last tile first. Each word is looked up while the one before is delivered.
  __device__ void deliver_tiles(const Window& window, int begin, int end, int batch, int first_head, int heads) {
    const u32 last = plan.marked.place_of(window.window, end - 1);
    int word = last / kWordTiles;
    const int square = window.first_line() / kTileSize % kWordTiles;
    Turns next = look_up(window, word);
    if (kSlides) next.listed &= lowest_bits(last % kWordTiles + 1);
    for (int left = end - begin; left > 0; word--) {
      const Turns turns = next;
      next = look_up(window, max(word - 1, 0));
      const int own_before = turns.squares.tiles_before(square);
      const int own_after = turns.squares.tiles_before(square + kBands);
#pragma unroll 1
      for (u32 listed = turns.listed; listed && left > 0; left--) {
        const int lane = kWordTiles - 1 - __clz(listed), row = (word * kWordTiles + lane) * kTileSize;
        const int before = __shfl_sync(kWholeWarp, own_before, lane), after = __shfl_sync(kWholeWarp, own_after, lane);
#pragma unroll 1
        for (int head = first_head; head < first_head + heads; head++, sent++) {
          if (sent % kCouriers == number && lane_in_warp() == 0)
            deliver(plan.query_sums.tile_of(batch, head, row), before, after);
          __syncwarp();
        }
        listed ^= 1u << lane;
      }
    }
  }

  // The last band's parcel is ready first.
  __device__ void deliver(i64 tile, int squares_before, int squares_after) {
    u32* const progress = &plan.query_sums.progress[tile].squares;
    while (squares_before > 0 && load_acquiring(progress) != squares_before) continue;
#pragma unroll
    for (int band = kBands - 1; band >= 0; band--) {
      state.posts[band].full[number].wait(sent / kCouriers % 2);
      const u32 from = shared_address(&matrices_of(0).parcels[band]);
      Parcel* const to = Parcel::of(plan.query_sums, tile) + band;
      if (squares_before == 0) bulk_store(to, from, sizeof(Parcel));
      else bulk_add_floats(to, from, sizeof(Parcel));
      wait_for_bulk_reads();
      state.posts[band].empty.arrive();
    }
    wait_for_bulk_writes();
    store_releasing(progress, squares_after);  // other blocks see the writes only through its fence
  }
};
#endif
