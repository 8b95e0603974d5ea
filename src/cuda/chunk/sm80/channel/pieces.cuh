// Eight neighbouring elements of a row, on their way from device memory to a thread's registers.
// Their dtype is known only at run time.
#pragma once

#include "core/channel_problem.hpp"
#include "cuda/primitives/sm80/global_matrix.cuh"

namespace gdn::cuda::portable {

// A tensor with a row for each token and head, and what the host can work out for its loads.
struct PieceSource {
  View<4> view;
  int columns;  // zero if it is absent
  int element_bytes;
  int64_t row_bytes, column_bytes;
  bool whole;  // its pieces can be loaded 16 bytes at a time, and row_bytes fits 32 bits

  PieceSource(const View<4>& tensor, int width)
      : view(tensor),
        columns(view.present() ? width : 0),
        element_bytes(size_of(view.dtype)),
        row_bytes(view.stride[1] * element_bytes),
        column_bytes(view.stride[3] * element_bytes),
        whole(columns == 0 ||
              (columns % kPiece == 0 && is_vectorizable(view, view.dtype, columns) &&
               has_aligned_rows(view, 16))) {}

  __device__ __forceinline__ char* address(const Span& span, int head, int column) const {
    return static_cast<char*>(view.data) +
           view.offset(span.batch, span.begin, head, column) * element_bytes;
  }
};

// What a scan reads, beside a problem's beta.
struct ScanInputs {
  ChannelGates gates;
  PieceSource q, k, g, values;  // the last is v, or the optional dO
  bool whole_pieces;            // in the first three

  ScanInputs(const RuleProblem& p, const ChannelGates& channel_gates, const View<4>& v)
      : gates(channel_gates),
        q(p.q, p.key_dim),
        k(p.k, p.key_dim),
        g(gates.raw, p.key_dim),
        values(v, p.value_dim),
        whole_pieces(q.whole && k.whole && g.whole) {}
};

// Where a thread's pieces are. Those of the tokens from `length` on are zero.
struct PiecePlace {
  char* first;  // of token zero, `skipped` columns to the left
  int skipped;
  int token;
  int length;
  int column;
};

// One piece of each of kRows neighbouring rows. Without kMayBeFloat32, elements have 16 bits.
template <int kRows, bool kMayBeFloat32>
class Pieces {
 public:
  // After clear(), starts loading whole pieces, and asks L2 for those that are `ahead` tokens
  // further on.
  __device__ __forceinline__ void load(const PieceSource& source, const PiecePlace& place,
                                       int ahead) {
    char* first = place.first + place.skipped * source.element_bytes;
    const int row_bytes = static_cast<int>(source.row_bytes);
    const uint32_t length = place.column < source.columns ? place.length : 0;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const uint32_t token = place.token + row;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        load_if(words_[row][half], stepped(first, token, row_bytes) + 16 * half,
                (token < length) & (half == 0 || source.element_bytes == 4));
      }
    }
    // Two lanes share 32 bytes or more of a row.
    const uint32_t token = place.token + ahead + lane_id() % kRows;
    if (token < length) prefetch_to_l2(stepped(first, token, row_bytes));
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kRows * kHalves * 4; ++i)
      words_[i / 4 / kHalves][i / 4 % kHalves][i % 4] = 0;
  }

  // For a tensor without whole pieces: shifts element i in from the top, and waits for its load.
  // Eight calls fill the pieces.
  __device__ __forceinline__ void shift_in(const PieceSource& source, const PiecePlace& place,
                                           int i) {
    const bool wide = kMayBeFloat32 && source.element_bytes == 4;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int64_t offset =
          (place.token + row) * source.row_bytes + (place.skipped + i) * source.column_bytes;
      const uint32_t bits =
          load_bits_if(place.first + offset, wide ? DType::kFloat32 : DType::kBFloat16,
                       (place.token + row < place.length) & (place.column + i < source.columns));
#pragma unroll
      for (int at = 0; at < 4 * kHalves; ++at) {
        const bool is_top = at == 4 * kHalves - 1 || (at == 3 && !wide);
        const uint32_t above = is_top ? bits : words_[row][(at + 1) / 4 % kHalves][(at + 1) % 4];
        uint32_t& word = words_[row][at / 4][at % 4];
        word = wide ? above : word >> 16 | above << 16;
      }
    }
  }

  __device__ __forceinline__ void widen(DType dtype, Floats<kPiece> (&rows)[kRows]) const {
    if (kMayBeFloat32 && dtype == DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < kRows * kPiece; ++i) {
        rows[i / kPiece].at[i % kPiece] =
            __uint_as_float(words_[i / kPiece][i / 4 % kHalves][i % 4]);
      }
    } else if (dtype == DType::kFloat16) {
      unpack_all<__half>(rows);
    } else {
      unpack_all<__nv_bfloat16>(rows);
    }
  }

 private:
  static constexpr int kHalves = kMayBeFloat32 ? 2 : 1;

  template <class Element>
  __device__ __forceinline__ void unpack_all(Floats<kPiece> (&rows)[kRows]) const {
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i) {
      const float2 pair = unpack<Element>(words_[i / 4][0][i % 4]);
      rows[i / 4].at[i % 4 * 2] = pair.x;
      rows[i / 4].at[i % 4 * 2 + 1] = pair.y;
    }
  }

  uint32_t words_[kRows][kHalves][4];
};

}  // namespace gdn::cuda::portable
