// The softmax of Paddle's recipe, in place, with one warp for each row.

constexpr unsigned kAllLanes = ~0u;

__device__ float warp_sum(float x) {
  for (int step = 16; step; step >>= 1) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

__device__ float warp_max(float x) {
  for (int step = 16; step; step >>= 1) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

extern "C" __global__ void softmax_forward(const int* offset, float* scores, int rows, float scale) {
  const int row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (row >= rows) return;
  const int first = offset[row] + threadIdx.x % 32, end = offset[row + 1];
  float peak = -1e30f, total = 0;
  for (int i = first; i < end; i += 32) peak = fmaxf(peak, scores[i]);
  peak = warp_max(peak);
  for (int i = first; i < end; i += 32) total += __expf((scores[i] - peak) * scale);
  const float inverse = 1 / warp_sum(total);
  for (int i = first; i < end; i += 32) scores[i] = __expf((scores[i] - peak) * scale) * inverse;
}

extern "C" __global__ void softmax_backward(const int* offset, const float* weights, float* grad, int rows,
                                            float scale) {
  const int row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (row >= rows) return;
  const int first = offset[row] + threadIdx.x % 32, end = offset[row + 1];
  float delta = 0;
  for (int i = first; i < end; i += 32) delta += weights[i] * grad[i];
  delta = warp_sum(delta);
  for (int i = first; i < end; i += 32) grad[i] = weights[i] * (grad[i] - delta) * scale;
}
