// With RELAYS, a fifth product takes the query pass's place: grad_query += score_grads^T K, over both bands' keys.
//
// Each band takes half of the channels, and leaves them in a parcel for a courier. The bands stash their score
// gradients in turn, and after its turn each multiplies the last pair that is whole. So the first band is a tile
// behind, and neither waits for the other.
#pragma once
#include "tile/backward.cuh"

#if RELAYS
static_assert(kBands == 2 && kKeyDim == kBands * kPanelWidth, "each band takes a panel of the keys");

class QueryRelay {
  Consumer& consumer;
  float sums[sums_for(kPanelWidth)];
  int tiles = 0;  // stashed in this task

 public:
  __device__ explicit QueryRelay(Consumer& consumer) : consumer(consumer) {}

  // During this band's turn.
  __device__ void stash(const HalfWeights& score_grads, int half) {
    const CellMatrix& to = matrices_of(0).score_grads[tiles % 2][consumer.band];
    const u32 row = down_first(to, own_row(0) / 16 * 16);
#pragma unroll
    for (int step = 0; step < kHalfLines / kDepthStep; step++) {
      const u32* words = score_grads.words + 4 * step;
      store_matrices(to.moved(row, 0, (half * kHalfLines + step * kDepthStep) / kVector),
                     {words[0], words[1], words[2], words[3]});
    }
    if (half == kHalves - 1) publish_stores(), tiles++;
  }

  // After the turn, and before the tile's last products.
  __device__ void begin_tile() {
    if (!is_behind()) consumer.sync();
    issue(tiles - 1 - is_behind());  // which means nothing before the first pair is whole
  }

  // The parcel is sent while those run. It releases their stage.
  __device__ void finish_tile() {
    wait_for_products<1>();
    pin(sums);
    if (tiles > is_behind()) send();
    wait_for_products();
    consumer.release_stage();
  }

  // For a tile in which only the other band has cells.
  __device__ void skip_tile() {
    consumer.take_turn();
#pragma unroll
    for (int half = 0; half < kHalves; half++) stash({}, half);
    consumer.pass_turn();
    begin_tile(), commit_products(), finish_tile();
  }

  __device__ void finish_task() {
    if (tiles == 0) return;
    consumer.take_turn(), consumer.pass_turn();
    if (!is_behind()) return consumer.release_held();
    issue(tiles - 1);
    wait_for_products();
    pin(sums);
    consumer.release_held();
    send();
  }

 private:
  __device__ bool is_behind() const { return consumer.band == 0; }

  __device__ void issue(u32 tile) {
    auto& held = matrices_of(0).held[0];
    const auto& stashes = matrices_of(0).score_grads[tile % 2];
    const int channel = consumer.band * kPanelWidth;
    begin_products();
    issue_transposed<false>(sums, stashes[0], held[0].key_like(), channel);
    issue_transposed<true>(sums, stashes[1], held[1].key_like(), channel);
    commit_products();
  }

  __device__ void send() {
    Post& post = state_of(0).posts[consumer.band];
    Parcel& parcel = matrices_of(0).parcels[consumer.band];
    post.empty.wait(consumer.parcels_sent % 2 ^ 1);
#pragma unroll
    for (int i = 0; i < sums_for(kPanelWidth); i += 2)
      parcel.pairs[i / 4][own_row(side_of(i))][lane_in_quad()] = {sums[i], sums[i + 1]};
    publish_stores();
    post.full[consumer.parcels_sent++ % kCouriers].arrive();
  }
};
#else
struct QueryRelay {
  __device__ explicit QueryRelay(Consumer&) {}
  __device__ void stash(const HalfWeights&, int) {}
  __device__ void begin_tile() {}
  __device__ void finish_tile() {}
  __device__ void skip_tile() {}
  __device__ void finish_task() {}
};
#endif
