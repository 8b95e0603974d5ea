#pragma once

#include "cuda/common/scalars.cuh"

namespace gdn::cuda {

// Zeroes the output rows before the first packed sequence and after the last. The grid shares the
// work; `warp` is the caller's index among the `warps` that take part.
__device__ __forceinline__ void zero_padding_rows(const ForwardProblem& p, int warp, int warps) {
  if (!p.cu_seqlens.present()) return;
  const int begin = packed_offset(p, 0);
  const int used = max(packed_offset(p, p.sequences) - begin, 0);
  const int64_t rows = static_cast<int64_t>(p.tokens - used) * p.value_heads;
  for (int64_t row = warp; row < rows; row += warps) {
    const int padding = static_cast<int>(row / p.value_heads);
    const int token = padding < begin ? padding : padding + used;
    for (int column = lane_id(); column < p.value_dim; column += kWarpSize) {
      store_float(p.o.data, p.o.dtype, p.o.offset(0, token, row % p.value_heads, column), 0);
    }
  }
}

}  // namespace gdn::cuda
