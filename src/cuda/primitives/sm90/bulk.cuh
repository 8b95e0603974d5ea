// More forms of the bulk copies in ptx.cuh: with a policy for L2, adding, and only to L2.
#pragma once

#include "cuda/primitives/sm90/ptx.cuh"

namespace gdn::cuda::hopper {

__device__ __forceinline__ void load_bytes(void* target, const void* source, uint32_t bytes,
                                           Barrier& done, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(target)),
      "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(shared_address(&done)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void store_bytes(void* target, const void* source, uint32_t bytes,
                                            uint64_t policy) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(
          __cvta_generic_to_global(target)),
      "r"(shared_address(source)), "r"(bytes), "l"(policy)
      : "memory");
}

// Adds 16-bit numbers to those in device memory.
__device__ __forceinline__ void add_bytes(void* target, const void* source, uint32_t bytes,
                                          bool are_float16) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %3, 0;\n"
      "@p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.noftz.f16 [%0], [%1], %2;\n"
      "@!p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.noftz.bf16 [%0], [%1], %2;\n}" ::
          "l"(__cvta_generic_to_global(target)),
      "r"(shared_address(source)), "r"(bytes), "r"(int{are_float16})
      : "memory");
}

__device__ __forceinline__ void prefetch_bytes(const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(source)),
               "r"(bytes));
}

}  // namespace gdn::cuda::hopper
