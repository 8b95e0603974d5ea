#pragma once

#include "cuda/common/scalars.cuh"

namespace gdn::cuda {

// Zeroes the output rows before the first packed sequence and after the last. The grid shares the
// work; `warp` is the caller's index among the `warps` that take part.
__device__ __forceinline__ void zero_padding_rows(const ForwardProblem& p, int warp, int warps) {
  if (!p.cu_seqlens.present()) return;
  const int begin = packed_offset(p, 0);
  const int used = max(packed_offset(p, p.sequences) - begin, 0);
  const uint32_t rows = static_cast<uint32_t>(p.tokens - used) * p.value_heads;
  for (uint32_t row = warp; row < rows; row += warps) {
    const int padding = row / p.value_heads;
    const int head = row % p.value_heads;
    const int token = padding < begin ? padding : padding + used;
#pragma unroll 1
    for (int column = lane_id(); column < p.value_dim; column += kWarpSize) {
      store_float(element_address(p.o, p.o.offset(0, token, head, column)), p.o.dtype, 0);
    }
  }
}

}  // namespace gdn::cuda
