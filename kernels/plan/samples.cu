// A survey's samples of the rows at each height of window, and of the keys. See plan/survey.cuh.
#include "plan/survey.cuh"

struct Heights {
  i64 of_windows[kHeights];  // the first is a band's
};

__device__ inline void sample_keys(const Source& source, const Surveying& all, Scratch& scratch) {
  const Windows bands = all.in_order();
  take_sample(source, bands, scratch, [&](Window& rows, int items, bool folds) {
    int own[kMostBands] = {};
    for_each_key_window(all, rows, folds, [&](int bands, int, int slots) { own[bands - 1] += slots; });
#pragma unroll
    for (int i = 0; i < kMostBands; i++)
      if (const int slots = block_sum<kMostThreads>(own[i]); threadIdx.x == 0)
        atomicAdd(&all.found->key_slots[i], u64(slots));
    if (threadIdx.x == 0) atomicAdd(&all.found->key_items, u64(items));
  });
}

// The first kSampleBands blocks sample the keys, and as many more each height. A band stands for other heights that
// hold all the rows, as it does. It also clears the `key_slots`.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    sample_heights(const __grid_constant__ SOURCE source, const __grid_constant__ Surveying all,
                   const __grid_constant__ Heights heights) {
  __shared__ Scratch scratch;
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < kMostBands * all.key_windows;
       i += gridDim.x * blockDim.x)
    all.key_slots[i] = 0;
  if (blockIdx.x < kSampleBands) return sample_keys(source, all, scratch);
  const int way = blockIdx.x / kSampleBands - 1, height = heights.of_windows[way];
  if (way == 0 || all.bands.lines > min(height, kTileSize))
    sample_tiles(source, all.in_order().with_height(height), scratch, all.found->of_heights[way]);
}
