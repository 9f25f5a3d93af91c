// Hopper's copy engine (TMA), its barriers in shared memory, and its register budgets.
#pragma once
#include "ptx/ampere.cuh"

// Orders ordinary writes to shared memory before reads by the tensor cores.
__device__ inline void fence_for_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Completes a phase each time `count` arrivals have come.
struct Mbarrier {
  u64 state;

  __device__ void initialise(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // The current phase also waits for this many bytes from TMA.
  __device__ void expect_bytes(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Arrives once this thread's asynchronous copies so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // The warp's active lanes wait for the phase of this parity to end. On a new barrier, parity 1 counts as ended.
  __device__ void wait(u32 parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra.uni again;}" ::
            "r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// How TMA cuts boxes out of a [batch, head, row, channel] tensor: see runtime/tensor_maps.py.
struct alignas(64) TensorMap {
  u64 words[16];
};

// Has TMA fetch the box with this corner, and count its bytes at `barrier`. One thread calls it.
__device__ inline void tma_load(u32 to, const TensorMap& from, int batch, int head, int row, int channel,
                                Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(to), "l"(&from), "r"(channel), "r"(row), "r"(head), "r"(batch), "r"(shared_address(&barrier))
      : "memory");
}

// True in one lane of the warp, in a way that the compiler knows of.
__device__ inline bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// One arrival for the whole warp, after its ordinary stores.
__device__ inline void arrive_after_stores(Mbarrier& barrier) {
  __syncwarp();
  if (is_elected()) barrier.arrive();
}

// The warp stores four 8 x 8 matrices of 16-bit values, held as a product's sums are. Each lane says where a row goes.
__device__ inline void store_matrices(u32 row, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A word through which one block hands memory to another. All that the storing thread has seen done comes before it.
__device__ inline void store_releasing(u32* to, u32 word) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

__device__ inline u32 load_acquiring(const u32* from) {
  u32 word;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}

// Lets L2 forget these 128 bytes instead of writing them back. They must be written before they are read again.
__device__ inline void discard_cache_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// The copy engine writes bytes of shared memory to global memory, or adds them as floats. One thread calls these.
__device__ inline void bulk_store(void* to, u32 from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}

__device__ inline void bulk_add_floats(void* to, u32 from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

__device__ inline void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// After the wait for their reads.
__device__ inline void wait_for_bulk_writes() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
