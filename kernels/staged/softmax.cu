// The staged engine's softmax over [batch, head, entry] values, and its backward. A warp takes one row, of any length.
//
// Compile with HAS_MASKS.
#include "common/masks.cuh"
#include "common/softmax_state.cuh"
#include "staged/rows.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    softmax_forward(Real* __restrict__ weights, Real* __restrict__ lse, const Real* __restrict__ values,
                    const __grid_constant__ Rows rows, const __grid_constant__ Masks masks) {
  const Row row(rows);
  weights += row.first_value, values += row.first_value;
  const auto score_of = [&](int entry) {
    const bool kept = !HAS_MASKS || masks.keeps(row.batch, row.head, row.index, row.columns[entry]);
    return masked_score<Real>(values[entry], rows.scale, 0, kept && values[entry] != -infinity());
  };

  SoftmaxState<Real> state;
  for (int entry = row.begin; entry < row.end; entry += kLanes) {
    const Real score = score_of(entry);
    state.raise(score);
    state.total += state.weight(score);
  }
  state.raise(lane_max<kLanes>(state.peak));
  state.total = lane_sum<kLanes>(state.total);

  const Real normaliser = state.normaliser();
  for (int entry = row.begin; entry < row.end; entry += kLanes) {
    const Real score = score_of(entry);
    weights[entry] = score == -infinity() ? 0 : state.weight(score) * normaliser;
  }
  if (row.exists && threadIdx.x % kLanes == 0) lse[row.id] = state.peak + log(state.total);
}

// An entry of weight 0 is hidden: its incoming gradient may be NaN and is never used. `grad_lse` may be null.
extern "C" __global__ void __launch_bounds__(kThreads)
    softmax_backward(Real* __restrict__ grad_values, const Real* __restrict__ weights,
                     const Real* __restrict__ grad_weights, const Real* __restrict__ grad_lse,
                     const __grid_constant__ Rows rows) {
  const Row row(rows);
  grad_values += row.first_value, weights += row.first_value, grad_weights += row.first_value;

  Real delta = 0;
  for (int entry = row.begin; entry < row.end; entry += kLanes) {
    const Real weight = weights[entry], grad = grad_weights[entry];
    if (weight != 0) delta += weight * grad;
  }
  delta = lane_sum<kLanes>(delta);
  if (grad_lse && row.exists) delta -= grad_lse[row.id];

  for (int entry = row.begin; entry < row.end; entry += kLanes) {
    const Real weight = weights[entry], grad = grad_weights[entry];
    grad_values[entry] = weight == 0 ? 0 : weight * (grad - delta) * Real(rows.scale);
  }
}
