// A row of a dense tensor, spread over a subwarp of kLanes threads that each move 16 bytes at a time.
//
// Compile with LANES.
#pragma once
#include "common/problem.cuh"

constexpr int kLanes = LANES;
static_assert(kLanes >= 1 && kWarpSize % kLanes == 0, "subwarps must fill a warp exactly");

__device__ inline int lane_in_subwarp() { return threadIdx.x % kLanes; }

// Where this lane's vectors of kWidth values lie in a row of kDim. Every lane holds all of a row of one.
template <int kDim, int kWidth = kVector>
struct Spread {
  static constexpr bool kIsScalar = kDim == 1;
  static constexpr int kVectors = ceil_div(kDim, kLanes* kWidth);
  static constexpr int kValues = kIsScalar ? 1 : kVectors * kWidth;
  __device__ static int start(int vector) { return kIsScalar ? 0 : (vector * kLanes + lane_in_subwarp()) * kWidth; }
  __device__ static int channel(int i) { return start(i / kWidth) + i % kWidth; }
  __device__ static bool has(int vector) { return kDim % (kLanes * kWidth) == 0 || start(vector) < kDim; }

  // Whether this lane is the one to write what it holds.
  __device__ static bool is_writer() { return !kIsScalar || lane_in_subwarp() == 0; }

  // Adds up the lanes' shares of a sum over the row. The whole warp calls it.
  __device__ static float total(float share) { return kIsScalar ? share : lane_sum<kLanes>(share); }
};

// A lane's share as it lies in memory. Loads are issued long before their values are unpacked.
template <int kDim, typename Scalar = Element, int kWidth = kVectorBytes / sizeof(Scalar)>
struct Packed : Spread<kDim, kWidth> {
  using Layout = Spread<kDim, kWidth>;
  uint4 vectors[Layout::kVectors];

  // Holds zeros, and reads nothing, unless `wanted`.
  __device__ void load(const Scalar* row, bool wanted = true) { load_share(row + Layout::start(0), wanted); }

  __device__ void load_share(const Scalar* first, bool wanted) {
    if constexpr (Layout::kIsScalar) {
      vectors[0].x = load_bits_if<sizeof(Scalar)>(first, wanted);
    } else {
#pragma unroll
      for (int v = 0; v < Layout::kVectors; v++)
        vectors[v] = load_vector_if(first + v * kLanes * kWidth, wanted && Layout::has(v));
    }
  }

  __device__ void pin() {
#pragma unroll
    for (int v = 0; v < Layout::kVectors; v++) ::pin(vectors[v].x);
  }

  // In place of a load: the first channels of a row that is at least as long.
  template <int kOtherDim>
  __device__ void take_from(const Packed<kOtherDim, Scalar>& other) {
#pragma unroll
    for (int v = 0; v < Layout::kVectors; v++)
      if constexpr (kDim <= kOtherDim) vectors[v] = kDim == kOtherDim || Layout::has(v) ? other.vectors[v] : uint4{};
  }

  // The one that holds value `i`.
  __device__ u32 word(int i) const {
    const uint4& vector = vectors[i / kWidth];
    const int index = i % kWidth * int(sizeof(Scalar)) / 4;
    return index == 0 ? vector.x : index == 1 ? vector.y : index == 2 ? vector.z : vector.w;
  }

  __device__ float operator[](int i) const {
    if constexpr (sizeof(Scalar) == 4) return __uint_as_float(word(i));
    else return i % 2 ? unpack_pair<Scalar>(word(i)).y : unpack_pair<Scalar>(word(i)).x;
  }
};

// One head of a tensor, from which a single multiply-add finds a row. The host keeps row strides below 4 GiB.
template <typename Scalar>
struct HeadRows {
  const char* origin;
  u32 row_bytes;

  __device__ HeadRows(const View<Scalar>& tensor, int batch, int head, int start = lane_in_subwarp() * kVector)
      : origin(opaque(reinterpret_cast<const char*>(tensor.at(batch, head) + start))),
        row_bytes(tensor.row_stride * sizeof(Scalar)) {}

  __device__ Scalar* operator[](u32 row) const { return (Scalar*)(origin + u64(row) * row_bytes); }
};

// A lane's share in float32.
template <int kDim, int kWidth = kVector>
struct Fragment : Spread<kDim, kWidth> {
  using Layout = Spread<kDim, kWidth>;
  float values[Layout::kValues] = {};

  __device__ float operator[](int i) const { return values[i]; }

  template <typename Other>
  __device__ static Fragment of(const Other& other) {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < Layout::kValues; i++) fragment.values[i] = other[i];
    return fragment;
  }

  template <typename Scalar>
  __device__ static Fragment load(const Scalar* row, bool wanted = true) {
    Packed<kDim, Scalar> packed;
    packed.load(row, wanted);
    return of(packed);
  }

  template <typename Other>
  __device__ void add(const Other& other, float factor = 1) {
#pragma unroll
    for (int i = 0; i < Layout::kValues; i++) values[i] = fmaf(other[i], factor, values[i]);
  }

  __device__ Fragment times(float factor) const {
    Fragment product;
#pragma unroll
    for (int i = 0; i < Layout::kValues; i++) product.values[i] = values[i] * factor;
    return product;
  }

  // This lane's share of a dot product, added to `sum`.
  template <typename Other>
  __device__ float share_of_dot(const Other& other, float sum = 0) const {
#pragma unroll
    for (int i = 0; i < Layout::kValues; i++) sum = fmaf(values[i], other[i], sum);
    return sum;
  }

  // The dot product of the whole rows, in every lane. The whole warp calls it.
  template <typename Other>
  __device__ float dot(const Other& other) const {
    return Layout::total(share_of_dot(other));
  }

  // What `store` loses by rounding to a 16-bit Element.
  template <typename Half = Element>
  __device__ Fragment rounding_error() const {
    Fragment error;
#pragma unroll
    for (int i = 0; i < Layout::kValues; i += 2) {
      const float2 rounded = unpack_pair<Half>(pack_pair<Half>(values[i], values[i + 1]));
      error.values[i] = values[i] - rounded.x, error.values[i + 1] = values[i + 1] - rounded.y;
    }
    return error;
  }

  // Scalar is Element, another type of its size, or float.
  template <typename Scalar>
  __device__ void store(Scalar* row) const {
#pragma unroll
    for (int v = 0; v < Layout::kVectors; v++) {
      if (!Layout::has(v)) continue;
      const float* x = values + v * kWidth;
      if constexpr (Layout::kIsScalar) {
        if (Layout::is_writer()) store_one(row, x[0]);
      } else if constexpr (sizeof(Scalar) == 2) {
        *reinterpret_cast<uint4*>(row + Layout::start(v)) = {
            pack_pair<Scalar>(x[0], x[1]), pack_pair<Scalar>(x[2], x[3]), pack_pair<Scalar>(x[4], x[5]),
            pack_pair<Scalar>(x[6], x[7])};
      } else {
        Scalar* const own = kWidth > 4 ? opaque(row + Layout::start(v)) : row + Layout::start(v);
#pragma unroll
        for (int i = 0; i < kWidth; i += 4) *reinterpret_cast<float4*>(own + i) = {x[i], x[i + 1], x[i + 2], x[i + 3]};
      }
    }
  }

  // Reads what `store` wrote as float, perhaps on another multiprocessor and so bypassing L1.
  __device__ static Fragment load_floats(const float* row) {
    Fragment fragment;
    const float* own = opaque(row + Layout::start(0));  // or every channel's offset would hold registers
    if constexpr (Layout::kIsScalar) {
      fragment.values[0] = __ldcg(own);
    } else {
#pragma unroll
      for (int i = 0; i < Layout::kValues; i += 4) {
        if (!Layout::has(i / kWidth)) continue;
        const float4 x = __ldcg(reinterpret_cast<const float4*>(own + i / kWidth * kLanes * kWidth + i % kWidth));
        fragment.values[i] = x.x, fragment.values[i + 1] = x.y, fragment.values[i + 2] = x.z,
        fragment.values[i + 3] = x.w;
      }
    }
    return fragment;
  }

  __device__ void add_atomically(float* row) const {
    float* const own = opaque(row + Layout::start(0));  // or every channel's offset would hold registers
#pragma unroll
    for (int i = 0; i < Layout::kValues; i++)
      if (Layout::has(i / kWidth)) ::add_atomically(own + (i / kWidth * kLanes * kWidth + i % kWidth), values[i]);
  }
};

using KeyFragment = Fragment<kKeyDim>;
using ValueFragment = Fragment<kValueDim>;
