// Warpgroup matrix products: 64 x N sums in float32, 16 steps deep, on ELEMENT operands.
//
// A thread holds N / 2 sums. Number 4j + 2r + c is in row 16 warp + lane / 4 + 8r, column 8j + 2 (lane % 4) + c.
// Packed in pairs, eight consecutive sums are one step's left operand for a further product.
#pragma once
#include "common/base.cuh"

#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." QUOTE(ELEMENT) "." QUOTE(ELEMENT) " "

#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#define SUMS_4(use, i) use(sums[i]), use(sums[i + 1]), use(sums[i + 2]), use(sums[i + 3])
#define SUMS_8(use, i) SUMS_4(use, i), SUMS_4(use, i + 4)
#define SUMS_16(use, i) SUMS_8(use, i), SUMS_8(use, i + 8)
#define SUMS_32(use, i) SUMS_16(use, i), SUMS_16(use, i + 16)
#define SUMS_64(use, i) SUMS_32(use, i), SUMS_32(use, i + 32)

// The instruction for each N. `use` says whether the sums are read, and `tail_n` lists what follows them.
#define MULTIPLY(use, tail_16, tail_32, tail_64, tail_128, ...)                                                  \
  if constexpr (kSums == 8) asm volatile(WGMMA(16) "{" NAMES_8 "}, " tail_16 : SUMS_8(use, 0) : __VA_ARGS__);    \
  if constexpr (kSums == 16) asm volatile(WGMMA(32) "{" NAMES_16 "}, " tail_32 : SUMS_16(use, 0) : __VA_ARGS__); \
  if constexpr (kSums == 32) asm volatile(WGMMA(64) "{" NAMES_32 "}, " tail_64 : SUMS_32(use, 0) : __VA_ARGS__); \
  if constexpr (kSums == 64) asm volatile(WGMMA(128) "{" NAMES_64 "}, " tail_128 : SUMS_64(use, 0) : __VA_ARGS__)
constexpr int kMostSums = 64;

// sums (+)= left x right, both in shared memory. The depth runs along both operands' lines, or, with kAcrossLines,
// across them.
template <bool kAccumulate, bool kAcrossLines, int kSums>
__device__ inline void multiply_shared(float (&sums)[kSums], u64 left, u64 right) {
  static_assert(kSums <= kMostSums, "no instruction is spelled out for more");
  if constexpr (kAccumulate) {
    MULTIPLY("+f", "%8, %9, 1, 1, 1, %10, %10;", "%16, %17, 1, 1, 1, %18, %18;", "%32, %33, 1, 1, 1, %34, %34;",
             "%64, %65, 1, 1, 1, %66, %66;", "l"(left), "l"(right), "n"(int(kAcrossLines)));
  } else {
    MULTIPLY("=f", "%8, %9, 0, 1, 1, %10, %10;", "%16, %17, 0, 1, 1, %18, %18;", "%32, %33, 0, 1, 1, %34, %34;",
             "%64, %65, 0, 1, 1, %66, %66;", "l"(left), "l"(right), "n"(int(kAcrossLines)));
  }
}

// The same with `left` in four registers.
template <bool kAccumulate, bool kAcrossLines, int kSums>
__device__ inline void multiply_registers(float* sums, const u32* left, u64 right) {
#define LEFT_RIGHT "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(int(kAcrossLines))
  if constexpr (kAccumulate) {
    MULTIPLY("+f", "{%8, %9, %10, %11}, %12, 1, 1, 1, %13;", "{%16, %17, %18, %19}, %20, 1, 1, 1, %21;",
             "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;", "{%64, %65, %66, %67}, %68, 1, 1, 1, %69;", LEFT_RIGHT);
  } else {
    MULTIPLY("=f", "{%8, %9, %10, %11}, %12, 0, 1, 1, %13;", "{%16, %17, %18, %19}, %20, 0, 1, 1, %21;",
             "{%32, %33, %34, %35}, %36, 0, 1, 1, %37;", "{%64, %65, %66, %67}, %68, 0, 1, 1, %69;", LEFT_RIGHT);
  }
}

// Products run asynchronously: begin, issue some, commit them as a batch, and wait before touching their registers.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kBatchesLeft = 0>
__device__ inline void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kBatchesLeft) : "memory");
}

// Keeps the compiler from moving reads and writes of these registers across a begin or a wait.
template <int kCount>
__device__ inline void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i++) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
__device__ inline void pin(u32 (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i++) asm volatile("" : "+r"(values[i])::"memory");
}
