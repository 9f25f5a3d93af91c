// A warp's matrix products: 16 x 8 sums in float32, 32 bytes deep, on ELEMENT operands. Floats count as TF32.
//
// Sum number 2r + c of a thread is in row lane / 4 + 8r, column 2 (lane % 4) + c. Of each 16 bytes of an operand's
// line, a thread holds word number lane % 4.
#pragma once
#include "ptx/instructions.cuh"

#define MMA(shape, type)                                                     \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

// Four sums += left x right. `left` has the upper and the lower eight rows for the first 16 bytes, then for the second.
__device__ inline void multiply_add(float* sums, const u32* left, const u32* right) {
  if constexpr (sizeof(ELEMENT) == 4) MMA("m16n8k8", "tf32");
  else MMA("m16n8k16", QUOTE(ELEMENT));
}

// The warp loads four matrices of 8 rows by 16 bytes from shared memory. Each lane says where a row lies.
__device__ inline void load_matrices(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// The same, and transposes each as 16-bit values.
__device__ inline void load_transposed(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}
