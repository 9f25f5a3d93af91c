// What the table in call/functions/operations.py calls. Each follows torch's rule for NaN, zero and negative numbers.
#pragma once
#include "ptx/instructions.cuh"

// `fn` takes the GPU's approximations. `exact` rounds as torch does, for values that end up rounded or compared.
template <bool kIsExact>
struct Math {
  static constexpr float kLog2E = ::kLog2E, kLn2 = 0.69314718056f;

  // Never joined with a sum, which the compiler might do in one kernel and not in the next.
  __device__ static float product(float x, float y) { return __fmul_rn(x, y); }
  template <typename Int>
  __device__ static Int product(Int x, Int y) {
    return x * y;
  }

  __device__ static float inverse(float x) {
    if (kIsExact) return 1 / x;
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  __device__ static float root(float x) {
    if (kIsExact) return sqrtf(x);
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  __device__ static float two_to(float x) { return kIsExact ? exp2f(x) : fast_exp2(x); }
  __device__ static float e_to(float x) { return kIsExact ? expf(x) : fast_exp2(x * kLog2E); }
  __device__ static float log_two(float x) { return kIsExact ? log2f(x) : __log2f(x); }
  __device__ static float log_e(float x) { return kIsExact ? logf(x) : product(__log2f(x), kLn2); }
  __device__ static float log_ten(float x) { return kIsExact ? log10f(x) : product(__log2f(x), 0.30102999566f); }
  __device__ static float logistic(float x) { return inverse(1 + e_to(-x)); }
  __device__ static float softplus(float x) { return x > 40 ? x : log1pf(e_to(x)); }

  // The instruction may err by 2^-11, which only 16-bit results hide.
  __device__ static float squash(float x) {
    if (kIsExact || sizeof(ELEMENT) == 4) return tanhf(x);
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }

  // The instructions are accurate only within one turn.
  __device__ static float within_turn(float x) {
    const float turns = rintf(x * 0.15915494309f);
    return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831854820f, x));
  }

  __device__ static float sine(float x) {
    if (kIsExact) return sinf(x);
    asm("sin.approx.f32 %0, %1;" : "=f"(x) : "f"(within_turn(x)));
    return x;
  }

  __device__ static float cosine(float x) {
    if (kIsExact) return cosf(x);
    asm("cos.approx.f32 %0, %1;" : "=f"(x) : "f"(within_turn(x)));
    return x;
  }

  __device__ static float absolute(float x) { return fabsf(x); }
  template <typename Int>
  __device__ static Int absolute(Int x) {
    return x < 0 ? -x : x;
  }

  template <typename Number>
  __device__ static Number sign(Number x) {
    return x > 0 ? 1 : x < 0 ? -1 : 0;
  }

  template <typename Number>
  __device__ static Number larger(Number x, Number y) {
    return x > y || x != x ? x : y;
  }

  template <typename Number>
  __device__ static Number smaller(Number x, Number y) {
    return x < y || x != x ? x : y;
  }

#if __CUDA_ARCH__ >= 800
  __device__ static float larger(float x, float y) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
  }

  __device__ static float smaller(float x, float y) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
  }
#endif

  template <typename Number>
  __device__ static Number relu(Number x) {
    return larger(x, Number(0));
  }

  // The slope of a maximum by its first argument.
  __device__ static float lead(float x, float y) { return x < y ? 0 : x == y ? 0.5f : 1; }

  // An integer divided by zero gives 0, and leaves 0.
  __device__ static float trunc_divide(float x, float y) { return truncf(x / y); }
  template <typename Int>
  __device__ static Int trunc_divide(Int x, Int y) {
    return (y == 0 ? 0 : x) / (y == 0 ? 1 : y);
  }

  __device__ static float leftover(float x, float y) { return fmodf(x, y); }
  template <typename Int>
  __device__ static Int leftover(Int x, Int y) {
    return x % (y == 0 ? 1 : y);
  }

  template <typename Number>
  __device__ static bool overshoots(Number rest, Number y) {
    return (rest != 0) & ((rest < 0) != (y < 0));
  }

  template <typename Number>
  __device__ static Number modulo(Number x, Number y) {
    const Number rest = leftover(x, y);
    return overshoots(rest, y) ? rest + y : rest;
  }

  __device__ static float floor_divide(float x, float y) {
    const float rest = leftover(x, y);
    return y == 0 ? x / y : rintf((x - rest) / y - overshoots(rest, y));
  }

  template <typename Int>
  __device__ static Int floor_divide(Int x, Int y) {
    const Int quotient = trunc_divide(x, y);
    return quotient - ((y != 0) & overshoots(x - quotient * y, y));
  }

  __device__ static float power(float x, float y) { return powf(x, y); }
  __device__ static i64 power(i64 x, i64 y) {
    if (y < 0) return x == 1 || x == -1 ? (y & 1 ? x : 1) : 0;
    u64 result = 1;
    for (u64 square = x; y > 0; y >>= 1, square *= square) result *= y & 1 ? square : 1;
    return result;
  }

  __device__ static float by_base(float x, float y) { return y == 0 ? 0 : y * powf(x, y - 1); }
  __device__ static float by_exponent(float x, float y, float power) { return x == 0 && y >= 0 ? 0 : power * log_e(x); }
  __device__ static float by_leg(float x, float y) { return x == 0 && y == 0 ? 0 : x * inverse(x * x + y * y); }

  __device__ static bool flipped(bool x) { return !x; }
  template <typename Int>
  __device__ static Int flipped(Int x) {
    return ~x;
  }

  template <typename Int>
  __device__ static Int left_shift(Int x, Int by) {
    return by < 0 || by >= Int(8 * sizeof(Int)) ? 0 : Int(u64(x) << by);
  }

  template <typename Int>
  __device__ static Int right_shift(Int x, Int by) {
    constexpr Int kMost = 8 * sizeof(Int) - 1;
    return x >> (by < 0 || by > kMost ? kMost : by);
  }
};

using fn = Math<false>;
using exact = Math<true>;
