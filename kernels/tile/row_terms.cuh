// What the query pass works out about its rows before their first tile.
#pragma once
#include "tile/back_end.cuh"

// The dot product of two rows, in every thread of the quad. `left(vector)` and `right(vector)` give 16 bytes of each.
// The left is rounded as the tensor cores will see it.
template <int kDim, typename Left, typename Right>
__device__ inline float dot_in_quad(Left left, Right right) {
  float sum = 0;
#pragma unroll 8
  for (int first = 0; first < kDim / kVector; first += 4) {
    Packed<kVector> a, b;
    a.vectors[0] = left(first + lane_in_quad()), b.vectors[0] = right(first + lane_in_quad());
#pragma unroll
    for (int i = 0; i < kVector; i++) sum = fmaf(kIsTf32 ? __uint_as_float(round_to_tf32(a[i])) : a[i], b[i], sum);
  }
  return lane_sum<4>(sum);
}

template <int kDim>
__device__ inline auto row_in(const Matrix<kDim, kTileSize>& lines, int row) {
  return [&lines, row](int vector) { return *reinterpret_cast<const uint4*>(lines.bytes + lines.place(row, vector)); };
}

// Padding reads row 0.
template <int kDim, typename Scalar>
__device__ inline auto row_in(const View<Scalar>& tensor, const Site& site) {
  const Scalar* row = tensor.at(site.batch, site.unit, max(site.line, 0));
  return [row](int vector) { return load_vector_if(row + vector * kVector, vector < kDim / kVector); };
}

// The values of this thread's two rows, by cell.
struct PerRow {
  float sides[2];

  __device__ float operator[](int cell) const { return sides[side_of(cell)]; }
};

struct OwnTerms {
  PerRow lse2, delta;

  __device__ OwnTerms(const Problem& problem, const Gradients& grads, Consumer& consumer) {
#if STREAMS_OUTPUTS
#pragma unroll 1
    for (int band = 0; band < kBands; band++) {
      consumer.wait_for_stage();
      if (band == consumer.band) find(problem, grads, consumer, 0), find(problem, grads, consumer, 1);
      consumer.release_stage();
    }
#else
    find(problem, grads, consumer, 0), find(problem, grads, consumer, 1);
#endif
  }

  __device__ void find(const Problem& problem, const Gradients& grads, const Consumer& consumer, int side) {
    const int row = own_row(side);
    const Site site = consumer.site(row);
#if STREAMS_OUTPUTS
    const RowStats stats = {consumer.metadata().stats[0][row], consumer.metadata().stats[1][row]};
    const auto grad_out = row_in(consumer.held_lines().value_like(), row);
    const auto out = row_in(consumer.streamed().value_like(), row);
#else
    const RowStats stats = *problem.stats.at(site.batch, site.unit, max(site.line, 0));
    const auto grad_out = row_in<kValueDim>(grads.out, site);
    const auto out = row_in<kValueDim>(problem.saved_out(), site);
#endif
    lse2.sides[side] = stats.lse2();
    delta.sides[side] = dot_in_quad<kValueDim>(grad_out, out) * problem.missing_gain();
    if (site.line < 0) return;
    if (grads.lse.data) delta.sides[side] -= *grads.lse.at(site.batch, site.unit, site.line);
    if ((!kScatter || kHasSinks) && lane_in_quad() == 0)
      *grads.terms.at(site.batch, site.unit, site.line) = {lse2.sides[side], delta.sides[side], stats};
  }

  __device__ PerRow lse2s() const { return lse2; }
  __device__ PerRow deltas() const { return delta; }
};
