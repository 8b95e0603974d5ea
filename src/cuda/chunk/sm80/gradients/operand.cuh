// q, k and dO as the backward pass reads them: as one or two planes of bfloat16.
#pragma once

#include "cuda/primitives/sm80/global_matrix.cuh"
#include "cuda/primitives/sm80/ptx.cuh"
#include "cuda/runtime/launch_site.hpp"

namespace gdn::cuda::portable {

// Whether a view has this dtype, and rows made of aligned 16-byte pieces.
inline bool has_whole_pieces(const View<4>& view, DType dtype, int columns) {
  return is_vectorizable(view, dtype, columns) && has_aligned_rows(view, 16) &&
         columns * size_of(dtype) % 16 == 0;
}

struct Operand {
  View<4> view;
  int plane_stride;  // in elements
  int columns;       // zero makes the whole operand zero
  bool aligned;      // rows are made of aligned 16-byte pieces, and are under 2^28 elements apart
};

// The workspace that make_operand() needs.
size_t operand_bytes(const RuleProblem& p, const View<4>& view, int heads, int columns, int planes);

// Returns the tensor itself if it is one plane of bfloat16. Otherwise this starts a kernel that
// copies it to `workspace`.
Operand make_operand(const RuleProblem& p, const View<4>& view, int heads, int columns, int planes,
                     char* workspace, const Launch& launch);

// One head's rows of a span of tokens.
class OperandRows {
 public:
  __device__ __forceinline__ OperandRows(const Operand& operand, const Span& span, int head)
      : operand_(operand),
        data_(static_cast<uint16_t*>(operand.view.data) +
              operand.view.offset(span.batch, span.begin, head)),
        rows_(span.length) {}

  // Starts copying kRows x kColumns elements to shared memory, with zeros outside the operand.
  // target(plane, row, column) points to where a piece goes. `thread` is one of kThreads.
  template <class P, int kRows, int kColumns, int kThreads, class Function>
  __device__ __forceinline__ void copy(int first_row, int first_column, int thread,
                                       Function target) const {
    // Up to eight threads share a row, so that a row's further pieces are constant offsets.
    constexpr int kInRow = kColumns < 8 * kPiece ? kColumns / kPiece : 8;
    constexpr int kAcross = kColumns / kPiece / kInRow;
    constexpr int kRowStep = kThreads / kInRow;
    constexpr int kPieces = kRows / kRowStep * kAcross * P::kPlanes;
    const int row = thread / kInRow;
    const int column = thread % kInRow * kPiece;
    const int rows = rows_ - first_row - row;
    const int columns = operand_.columns - first_column - column;
    const int64_t row_stride = operand_.view.stride[1];
    const int64_t column_stride = operand_.view.stride[3];
    uint16_t* first =
        data_ + (first_row + row) * row_stride + (first_column + column) * column_stride;

    const auto with_piece = [&](int i, auto function) {
      const int plane = i % P::kPlanes;
      const int across = i / P::kPlanes % kAcross * kInRow * kPiece;
      const int down = i / P::kPlanes / kAcross * kRowStep;
      function(target(plane, row + down, column + across), plane, down, across);
    };
    // Only a copy in the workspace has two planes, and it is aligned.
    if (P::kPlanes == 2 || operand_.aligned) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        with_piece(i, [&](void* piece, int plane, int down, int across) {
          char* source = reinterpret_cast<char*>(first + plane * operand_.plane_stride);
          copy_async_if(shared_address(piece),
                        stepped(source, down, 2 * static_cast<int>(row_stride)) + 2 * across,
                        (down < rows) & (across < columns));
        });
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < kPieces; ++i) {
        with_piece(i, [&](void* piece, int, int down, int across) {
          const int count = down < rows ? columns - across : 0;
          *static_cast<uint4*>(piece) = gather_piece(
              first + down * row_stride + across * column_stride, column_stride, count);
        });
      }
    }
  }

 private:
  const Operand& operand_;
  uint16_t* data_;
  int rows_;
};

}  // namespace gdn::cuda::portable
