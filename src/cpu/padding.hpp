// Zeroes the rows of outputs that no kernel writes.
#pragma once

#include <cstring>

#include "core/problem.hpp"

namespace gdn::cpu {

// Some columns of one head of a [B, T, H, D] tensor, or one head of a [B, T, H] tensor.
template <int Rank>
void zero_rows(const View<Rank>& view, Span span, int head, int first_column = 0, int columns = 1) {
  const int64_t bytes = size_of(view.dtype);
  const int64_t stride = Rank == 4 ? view.stride[Rank - 1] : 1;
  const int run = stride == 1 ? columns : 1;  // adjacent elements
  for (int token = span.begin; token < span.begin + span.length; ++token) {
    for (int column = first_column; column < first_column + columns; column += run) {
      const int64_t at = view.offset(span.batch, token, head) + column * stride;
      std::memset(static_cast<char*>(view.data) + at * bytes, 0, run * bytes);
    }
  }
}

// The tokens before the first packed sequence and after the last.
template <class Problem, int Rank>
void zero_padding(const Problem& p, const View<Rank>& view, int heads, int columns = 1) {
  if (!p.cu_seqlens.present() || !view.present()) return;
  const int end = packed_offset(p, p.sequences);
  for (int head = 0; head < heads; ++head) {
    zero_rows(view, {0, 0, packed_offset(p, 0)}, head, 0, columns);
    zero_rows(view, {0, end, p.tokens - end}, head, 0, columns);
  }
}

}  // namespace gdn::cpu
