// The running state of one row's softmax.
#pragma once
#include "ptx/instructions.cuh"

__device__ inline float exponential(float x) { return fast_exp2(x * kLog2E); }
__device__ inline double exponential(double x) { return exp(x); }

template <typename Real>
struct SoftmaxState {
  Real peak = -infinity();  // what the weights are relative to: the largest score so far, or close to it
  Real total = 0;           // the sum of the weights

  // Moves the peak up to `score` if that is higher. Returns the factor by which sums of earlier weights must shrink.
  __device__ Real raise(Real score) {
    const Real shrink = score > peak ? exponential(peak - score) : Real(1);
    peak = fmax(peak, score);
    total *= shrink;
    return shrink;
  }

  // A score of -inf weighs 0, even in a row that has seen nothing else.
  __device__ Real weight(Real score) const { return exponential(score - (peak == -infinity() ? Real(0) : peak)); }

  // Turns weights into probabilities. A row with nothing visible gets zeros.
  __device__ Real normaliser() const { return total == 0 ? Real(0) : 1 / total; }
};
