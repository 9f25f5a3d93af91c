// Eight lines of a panel, through which a warp passes its sums so as to store whole cache lines.
#pragma once
#include "tile/matrix.cuh"
#include "tile/sums.cuh"

struct alignas(128) EpilogueBuffer {
  using Panel = Matrix<kPanelWidth, kTileSize>;
  static constexpr int kLinesAtOnce = kWarpSize / kLineVectors, kRounds = 8 / kLinesAtOnce;

  char bytes[8 * kLineBytes];

  // Which of the eight lines this lane reads in a round, and the channel within the panel that it starts at.
  __device__ static int line(int round) { return round * kLinesAtOnce + lane_in_warp() / kLineVectors; }
  __device__ static int channel() { return lane_in_warp() % kLineVectors * kVector; }

  template <int kSums>
  __device__ void write(const float (&sums)[kSums], int side, int panel, float factor) {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kLineVectors; first += 4) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float* pair = sums + 4 * (panel * kLineVectors + first + i) + 2 * side;
        words[i] = pack_pair<Element>(pair[0] * factor, pair[1] * factor);
      }
      store_matrices(shared_address(bytes) + Panel::place(lane_in_warp() % 8, first + lane_in_warp() / 8), words);
    }
    __syncwarp();
  }

  __device__ uint4 read(int round) const {
    return *reinterpret_cast<const uint4*>(bytes + Panel::place(line(round), channel() / kVector));
  }
};
