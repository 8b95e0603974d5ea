// Moves data between the caller's tensors, of any dtype and strides, and float32 tiles.
#pragma once

#include <cstdint>

#include "core/float_formats.hpp"
#include "core/problem.hpp"
#include "cpu/kernels/tile.hpp"

namespace gdn::cpu::GDN_ISA {

// A matrix within a tensor.
struct Slice {
  void* data;
  DType dtype;
  int64_t origin;
  int64_t row_stride;
  int64_t column_stride;
  int rows;
  int columns;
};

// [token, column] of one head of a [B, T, H, D] tensor.
inline Slice token_rows(const View<4>& view, Span span, int head, int columns,
                        int first_column = 0) {
  const int64_t origin = view.offset(span.batch, span.begin, head, first_column);
  return {view.data, view.dtype, origin, view.stride[1], view.stride[3], span.length, columns};
}

// One row, [token], of one head of a [B, T, H] tensor.
inline Slice token_scalars(const View<3>& view, Span span, int head) {
  const int64_t origin = view.offset(span.batch, span.begin, head);
  return {view.data, view.dtype, origin, 0, view.stride[1], 1, span.length};
}

// [key, value] of the state that starts at `origin`.
template <int Rank>
Slice state_rows(const View<Rank>& view, int64_t origin, int keys, int columns) {
  return {view.data, view.dtype, origin, view.stride[Rank - 2], view.stride[Rank - 1],
          keys,      columns};
}

template <class Visit>
void with_format(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  visit(Float32{});
}

// Calls visit(format, tensor element, tile element) on each element of the slice.
template <class Visit>
void for_each_element(const Slice& slice, Tile tile, Visit visit) {
  with_format(slice.dtype, [&]<class Format>(Format format) {
    auto* first = static_cast<typename Format::Storage*>(slice.data) + slice.origin;
    for (int row = 0; row < slice.rows; ++row) {
      auto* __restrict outside = first + row * slice.row_stride;
      float* __restrict inside = tile[row];
      if (slice.column_stride == 1) {
        for (int at = 0; at < slice.columns; ++at) visit(format, outside[at], inside[at]);
      } else {
        for (int at = 0; at < slice.columns; ++at) {
          visit(format, outside[at * slice.column_stride], inside[at]);
        }
      }
    }
  });
}

// The rest of the tile becomes zero.
inline void load(const Slice& from, Tile to) {
  if (from.rows < to.rows || from.columns < to.columns) fill_zero(to);
  for_each_element(from, to, [](auto format, const auto& outside, float& inside) {
    inside = format.decode(outside);
  });
}

inline void store(Tile from, const Slice& to) {
  for_each_element(to, from, [](auto format, auto& outside, const float& inside) {
    outside = format.encode(inside);
  });
}

inline float load_scalar(const View<1>& view, int index) {
  float value = 0;
  with_format(view.dtype, [&]<class Format>(Format) {
    value = Format::decode(static_cast<typename Format::Storage*>(view.data)[view.offset(index)]);
  });
  return value;
}

// One number for each token of a chunk; zero past the last token.
template <int Tokens>
struct TokenScalars {
  TokenScalars(const View<3>& view, Span span, int head) {
    if (view.present()) load(token_scalars(view, span, head), tile());
  }

  Tile tile() { return {values, 1, Tokens, Tokens}; }
  float& operator[](int token) { return values[token]; }
  float operator[](int token) const { return values[token]; }

  alignas(Vector) float values[Tokens] = {};
};

// The tokens of `sequence` from `offset` on, `length` at most.
inline Span chunk_of(Span sequence, int offset, int length) {
  const int remaining = sequence.length - offset;
  return {sequence.batch, sequence.begin + offset, remaining < length ? remaining : length};
}

}  // namespace gdn::cpu::GDN_ISA
