// A matrix of rounded operands in shared memory, for asynchronous copies to fill.
//
// It is made of *lines* of 64 columns, whose 16-byte pieces are permuted so that eight consecutive
// rows lie in different banks. A SharedTile's padding does the same, but a copy then straddles
// lines of shared memory, and takes longer.
#pragma once

#include "cuda/primitives/sm80/ptx.cuh"
#include "cuda/primitives/sm80/shared_tile.cuh"

namespace gdn::cuda::portable {

inline constexpr int kLine = 64;

// A fragment is addressed by its first row and column in the tile.
template <class P, int kRows, int kColumns>
class alignas(2 * kLine) SwizzledTile {
 public:
  __device__ __forceinline__ Left<P> left(int row, int column) const {
    return load<Left<P>, false>(row, column, quarters_down());
  }
  __device__ __forceinline__ Left<P> left_transposed(int row, int column) const {
    return load<Left<P>, true>(row, column, quarters_across());
  }
  __device__ __forceinline__ Right<P> right(int row, int column) const {
    return load<Right<P>, true>(row, column, quarters_down());
  }
  __device__ __forceinline__ Right<P> right_transposed(int row, int column) const {
    return load<Right<P>, false>(row, column, quarters_across());
  }

  __device__ __forceinline__ uint16_t* at(int plane, uint32_t row, uint32_t column) {
    return &lines_[plane][column / kLine][row][column % kLine ^ row % 8 * kPiece];
  }

  __device__ __forceinline__ void store(int row, int column, const Floats<kVector>& floats) {
    const Rounded<P> first = round_pair<P>(floats.at[0], floats.at[1]);
    const Rounded<P> second = round_pair<P>(floats.at[2], floats.at[3]);
#pragma unroll
    for (int p = 0; p < P::kPlanes; ++p)
      *reinterpret_cast<uint2*>(at(p, row, column)) = {first.plane[p], second.plane[p]};
  }

  // Stores the transpose of a fragment in the first plane, rounded to Element.
  template <class Element>
  __device__ __forceinline__ void store_transposed(int row, int column, const Frag16& frag) {
    const auto pairs = to_right(to_left<Precision<Element, 1>>(frag));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint16_t* pair = at(0, row_of(0), column + i % 2 * 8) + (row + i / 2 * 8) * kLine;
      *reinterpret_cast<uint32_t*>(pair + column_of(0)) = pairs.plane[0][i];
    }
  }

  // One warp starts filling the tile from the front of `source`, with zeros outside it.
  template <class Element>
  __device__ __forceinline__ void copy_from(const GlobalMatrix<Element>& source) {
    for_each_piece(source, [](uint16_t* piece, const char* address, bool valid) {
      copy_async_if(shared_address(piece), address, valid);
    });
  }

  // One warp copies the first plane's bits to the front of `target`.
  template <class Element>
  __device__ __forceinline__ void copy_to(const GlobalMatrix<Element>& target) {
    if constexpr (std::is_same_v<Element, AnyLayout>) {
#pragma unroll 4
      for (int i = lane_id(); i < kRows * kColumns; i += kWarpSize) {
        if (const int row = i / kColumns, column = i % kColumns; target.holds(row, column))
          *reinterpret_cast<uint16_t*>(target.address(row, column)) = *at(0, row, column);
      }
    } else {
      uint4 pieces[kRows * kColumns / kPiece / kWarpSize];
      int next = 0;
      for_each_piece(target, [&](const uint16_t* piece, char*, bool) {
        pieces[next++] = *reinterpret_cast<const uint4*>(piece);
      });
      next = 0;
      for_each_piece(target, [&](const uint16_t*, char* address, bool valid) {
        const uint4 piece = pieces[next++];
        store_if<4>(address, {piece.x, piece.y, piece.z, piece.w}, valid);
      });
    }
    __syncwarp();
  }

 private:
  // Eight lanes take a line, so a row's further pieces are constant offsets. The matrix's rows must
  // be made of whole pieces.
  template <class Element, class Function>
  __device__ __forceinline__ void for_each_piece(const GlobalMatrix<Element>& matrix,
                                                 Function function) {
    const int row = lane_id() / 8;
    const int column = lane_id() % 8 * kPiece;
    const auto mine = matrix.from(row, column);
#pragma unroll
    for (int down = 0; down < kRows; down += 4) {
#pragma unroll
      for (int across = 0; across < kColumns; across += kLine) {
        function(at(0, row + down % 8, column) + (across / kLine * kRows + down / 8 * 8) * kLine,
                 mine.address(down, across), mine.holds(down, across));
      }
    }
  }

  template <class Operand, bool kTranspose>
  __device__ __forceinline__ Operand load(int row, uint32_t column, LanePlace place) const {
    const uint32_t first =
        shared_address(this) + 2 * (place.row * kLine + (place.column ^ place.row % 8 * kPiece));
    return load_operand<Operand, kTranspose>(
        (first ^ 2 * (column % kLine)) + 2 * kLine * (column / kLine * kRows + row),
        sizeof(lines_[0]));
  }

  uint16_t lines_[P::kPlanes][kColumns / kLine][kRows][kLine];
};

}  // namespace gdn::cuda::portable
