// Instructions that only the portable kernels use.
#pragma once

#include "cuda/primitives/ptx.cuh"

namespace gdn::cuda {

// copy_async() of 16 bytes, or of zeros if the source is not `valid`. A count of bytes would cost
// several more instructions.
__device__ __forceinline__ void copy_async_if(uint32_t target, const void* source, bool valid) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.eq.b32 p, %2, 0;\ncp.async.cg.shared.global [%0], [%1], 16, p;\n}" ::
          "r"(target),
      "l"(source), "r"(int{valid})
      : "memory");
}

// load_if() and store_if() of the low two bytes of a word.
__device__ __forceinline__ void load_half_if(uint32_t (&w)[1], const void* source, bool valid) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p ld.global.u16 %0, [%1];\n}"
               : "+r"(w[0])
               : "l"(source), "r"(int{valid}));
}

__device__ __forceinline__ void store_half_if(void* target, uint32_t word, bool valid) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p st.global.u16 [%0], %2;\n}" ::"l"(target),
      "r"(int{valid}), "r"(word));
}

}  // namespace gdn::cuda
