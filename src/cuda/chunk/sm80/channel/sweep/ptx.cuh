// The instructions of compute capability 8.0 that only the sweep uses.
#pragma once

#include "cuda/primitives/ptx.cuh"

namespace gdn::cuda::portable {

// Starts a copy of four bytes to shared memory, or stores zeros if the source is not `valid`.
__device__ __forceinline__ void copy_word_async(uint32_t target, const void* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 4 : 0)
               : "memory");
}

// Two products of bfloat16 numbers.
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(a),
                                         reinterpret_cast<const __nv_bfloat162&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

// Policies for L2. After its last use, a line is given up before others.
__device__ __forceinline__ uint64_t early_use() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint64_t last_use() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// load_if() and store_if() with a policy for L2.
template <int N>
__device__ __forceinline__ void load_if(uint32_t* w, const void* source, bool valid,
                                        uint64_t policy) {
  if constexpr (N == 1) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n"
        "@p ld.global.L2::cache_hint.L2::128B.b32 %0, [%1], %3;\n}"
        : "+r"(w[0])
        : "l"(source), "r"(int{valid}), "l"(policy));
  } else {
    static_assert(N == 2);
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %3, 0;\n"
        "@p ld.global.L2::cache_hint.L2::128B.v2.b32 {%0, %1}, [%2], %4;\n}"
        : "+r"(w[0]), "+r"(w[1])
        : "l"(source), "r"(int{valid}), "l"(policy));
  }
}

template <int N>
__device__ __forceinline__ void store_if(void* target, const uint32_t (&w)[N], bool valid,
                                         uint64_t policy) {
  if constexpr (N == 1) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n"
        "@p st.global.L2::cache_hint.b32 [%0], %2, %3;\n}" ::"l"(target),
        "r"(int{valid}), "r"(w[0]), "l"(policy));
  } else {
    static_assert(N == 2);
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n"
        "@p st.global.L2::cache_hint.v2.b32 [%0], {%2, %3}, %4;\n}" ::"l"(target),
        "r"(int{valid}), "r"(w[0]), "r"(w[1]), "l"(policy));
  }
}

}  // namespace gdn::cuda::portable
