// Asynchronous copies and named barriers, from compute capability 8.0 on. Shared memory is named by 32-bit addresses.
#pragma once
#include "common/base.cuh"

constexpr int kWarpgroupSize = 4 * kWarpSize;

__device__ inline char* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

__device__ inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Copies 16 bytes, or writes zeros if not `present`.
__device__ inline void copy_vector_async(u32 to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

__device__ inline void copy_word_async(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

__device__ inline void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of this thread's copies.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For every closed group. `wait_for_own_copies` is slower, since it must close one first.
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

// Named barriers, for `threads` threads of the block. Number 0 belongs to __syncthreads.
//
// The two roles of a key pass wait at different instructions, which synccheck allows only of the unaligned form.
#if PASS == KEY_PASS && ROLES > 1
#define BARRIER "barrier"
#else
#define BARRIER "bar"
#endif

__device__ inline void sync_threads(int name, int threads) {
  asm volatile(BARRIER ".sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ inline void arrive_at(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// All the threads must vote at the same instruction.
__device__ inline bool sync_threads_any(int name, int threads, bool vote) {
  int any;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(name), "r"(threads), "r"(int(vote))
               : "memory");
  return any;
}

// How many consecutive floats one atomic instruction adds to.
constexpr int kAtomicFloats = __CUDA_ARCH__ >= 900 ? 4 : 1;

__device__ inline void add_atomically(float* to, float4 x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
               : "memory");
}
