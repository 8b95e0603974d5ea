// Tensor maps, which tensors can have one, and the coordinates that they take.
#pragma once

#include <cuda.h>

#include "core/saved_layout.hpp"
#include "cuda/primitives/sm90/ptx.cuh"

namespace gdn::cuda::hopper {

// Maps of tokens have boxes of one tile. The axes are (column, token, head, -, batch), and T clips
// the last chunk.
//
// Packed sequences end where the map does not know. There the axes are (column, row, head, token,
// rewind): kPackedRows rows and any number of tokens, both with the tokens' stride, and an axis
// whose index kPackedRows goes back by that many tokens, modulo 2^64. A box at row kPackedRows - n
// and token t + n then reaches exactly the n tokens from t; TMA fills the rest with zeros, and
// stores skip it. The origin cannot simply be moved back instead, as TMA touches it for boxes that
// are out of range.
bool tokens_suit_tma(const View<4>& view, const RuleProblem& p, int heads);
CUtensorMap map_tokens(const View<4>& view, const RuleProblem& p, int heads, int columns);

// The same with other boxes. Those with rows of 128 bytes are swizzled like tiles, if asked.
struct TokenBox {
  uint32_t columns;
  uint32_t tokens;
  bool swizzled;
};
CUtensorMap map_tokens(const View<4>& view, const RuleProblem& p, int heads, int columns,
                       const TokenBox& box);

inline constexpr int kPackedRows = 1 << 30;

// A tile of a span's tokens.
template <int kTokens = kChunk>
__device__ __forceinline__ Coordinates tile_at(const RuleProblem& p, const Span& span, int chunk,
                                               int head, int column) {
  const bool packed = p.cu_seqlens.present();
  return {{column, (packed ? kPackedRows - span.length : span.begin) + chunk * kTokens, head,
           packed ? span.begin + span.length : 0, packed ? kPackedRows : span.batch}};
}

// The axes are (inner, outer, head, slot), and the boxes are those of a StateImage.
bool states_suit_tma(const View<4>& view, const RuleProblem& p, int slots, bool keys_inner);
CUtensorMap map_states(const View<4>& view, const RuleProblem& p, int slots, bool keys_inner);

__device__ __forceinline__ Coordinates state_at(bool keys_inner, int slot, int head,
                                                int first_value) {
  const int inner = keys_inner ? 0 : first_value;
  return {{inner, first_value - inner, head, slot, 0}};
}

// The axes are (element, column, row, head, segment), and a box is 8 rows of `box_columns`
// fragments.
CUtensorMap map_fragments(const SegmentMatrices& matrices, int segments, int box_columns);

}  // namespace gdn::cuda::hopper
