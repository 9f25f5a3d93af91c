// A call's `score_mod` and `product_mod`, as call/functions/emitter.py writes them.
//
// Compile with SCORE_MOD and PRODUCT_MOD, which name the generated headers. The structs below stand in without them.
// An object holds what depends only on its constructor's arguments, so build it outside the loop over entries.
//
//   ScoreMod mod = problem.score_mod(b, h);
//   mod.value(score, i, j)                       the new score; the same bits in every kernel
//   mod.with_slopes(score, i, j)                 that as `.value`, and its derivative as `.by_score`
//   mod.add_gradients(score, i, j, grad, sink)   for visible entries only, given the gradient of the new score
//   mod.flush(sink)                              after the last of those
//
// Any i and j are safe to pass, but outside the call's rows and keys the result means nothing.
//
// A sink is called as `sink(place, index, amount)`, and never within a branch. `place` is a constant that counts the
// function's learnt tensors, and `index` is a flat one, or -1 out of range. A learnt read whose indices depend only on
// the constructor's arguments is steady: it is summed in the object, and only `flush` sends it. The others go to the
// sink at once. functions/totals.cuh has the sink to global memory.
//
// A `ProductMod` stands for one feature d of one head, and is used alike. It adds its term to the `sum` that it is
// given.
#pragma once
#include "functions/math.cuh"
#include "functions/reads.cuh"

struct ScoreModSlopes {
  float value, by_score;
};

struct ProductModSlopes {
  float value, by_q, by_k, by_edge;
};

struct Absent {
  static constexpr int kSlots = 0;                           // of the problem's `arguments`
  static constexpr int kLearnt = 0;                          // tensors that need gradients; none in a forward
  static constexpr int kSteadyReads = 0, kVaryingReads = 0;  // of those
  static constexpr bool kCanHide = false;                    // whether it may return -inf
  static constexpr bool kOnlyAdds = false;                   // whether it is the score plus its value for a score of 0
  static constexpr bool kGoesByDistance = false;             // whether it uses i and j only as their difference

  template <typename... Arguments>
  __device__ void add_gradients(Arguments&&...) {}
  template <typename Sink>
  __device__ void flush(Sink&&) {}
};

#ifdef SCORE_MOD
#include SCORE_MOD
#else
struct ScoreMod : Absent {
  static constexpr bool kUsesI = false, kUsesJ = false;

  ScoreMod() = default;
  __device__ ScoreMod(const Slot* arguments, int b, int h) {}
  __device__ float value(float score, int i, int j) const { return score; }
  __device__ ScoreModSlopes with_slopes(float score, int i, int j) const { return {score, 1}; }
};
#endif

#ifdef PRODUCT_MOD
#include PRODUCT_MOD
#else
struct ProductMod : Absent {
  ProductMod() = default;
  __device__ ProductMod(const Slot* arguments, int h, int d) {}
  __device__ float value(float sum, float q, float k, float edge) const { return fmaf(q, k + edge, sum); }
  __device__ ProductModSlopes with_slopes(float sum, float q, float k, float edge) const {
    return {value(sum, q, k, edge), k + edge, q, q};
  }
};
#endif
