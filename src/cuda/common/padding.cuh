// Tokens that no sequence computes. The grid shares the work of zeroing their rows; `warp` is the
// caller's index among the `warps` that take part.
#pragma once

#include "cuda/common/scalars.cuh"

namespace gdn::cuda {

// Called by a whole warp. A view of rank 3 has one column.
template <int Rank>
__device__ __forceinline__ void zero_token(const View<Rank>& view, int batch, int token, int heads,
                                           int columns) {
#pragma unroll 1
  for (int head = 0; head < heads; ++head) {
    const int64_t row = view.offset(batch, token, head);
#pragma unroll 1
    for (int column = lane_id(); column < columns; column += kWarpSize) {
      store_float(element_address(view, row + column * view.stride[Rank - 1]), view.dtype, 0);
    }
  }
}

// The tokens before the first packed sequence and after the last.
template <class Function>
__device__ __forceinline__ void for_each_padding_token(const ForwardProblem& p, int warp, int warps,
                                                       Function function) {
  if (!p.cu_seqlens.present()) return;
  const int begin = packed_offset(p, 0);
  const int used = max(packed_offset(p, p.sequences) - begin, 0);
#pragma unroll 1
  for (int padding = warp; padding < p.tokens - used; padding += warps) {
    function(padding < begin ? padding : padding + used);
  }
}

// Zeroes o for padding tokens.
__device__ __forceinline__ void zero_padding_rows(const ForwardProblem& p, int warp, int warps) {
  for_each_padding_token(p, warp, warps,
                         [&](int token) { zero_token(p.o, 0, token, p.value_heads, p.value_dim); });
}

}  // namespace gdn::cuda
