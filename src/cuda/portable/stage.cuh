// What the stage kernels share: their chunks, their choice of element type, and blocks that go
// between device memory and registers directly.
//
// So that a lane's elements are neighbours in memory, those blocks hold a matrix's columns
// *interleaved*: place p of 16 is column 2 (p % 8) + p / 8. A product does not care, as long as
// both operands order the summed axis alike.
#pragma once

#include "cuda/backends.hpp"
#include "cuda/portable/shared_tile.cuh"

namespace gdn::cuda::portable {

inline constexpr int kChunkBlocks = kChunk / kBlock;

// One chunk of one head.
struct Chunk {
  int batch;
  int index;
  int head;
  int first_token;
  int tokens;

  // Heads count fastest, so blocks that run together read neighbouring memory.
  __device__ __forceinline__ Chunk(const StageShape& shape, unsigned number)
      : batch(number / shape.heads / shape.chunks()),
        index(number / shape.heads % shape.chunks()),
        head(number % shape.heads),
        first_token(index * kChunk),
        tokens(min(shape.tokens - first_token, kChunk)) {}

  template <class Element>
  __device__ __forceinline__ GlobalMatrix<Element> of(const View<4>& view, int columns) const {
    return {view, view.offset(batch, first_token, head), tokens, columns};
  }

  // A token past the end repeats the last one.
  __device__ __forceinline__ uint32_t bits(const View<3>& view, int token) const {
    return load_bits(view, view.offset(batch, first_token + min(token, tokens - 1), head));
  }
  __device__ __forceinline__ float scalar(const View<3>& view, int token) const {
    return widen(bits(view, token), view.dtype);
  }
};

inline int64_t count_chunks(const StageShape& shape) {
  return int64_t{shape.batch} * shape.chunks() * shape.heads;
}

// Calls start(Element{}) with the element type of `dtype`, or with AnyLayout.
template <class Function>
void with_element(bool vectorizable, DType dtype, Function start) {
  if (!vectorizable) return start(AnyLayout{});
  if (dtype == DType::kFloat32) return start(float{});
  if (dtype == DType::kFloat16) return start(__half{});
  start(__nv_bfloat16{});
}

// A block of a matrix, with interleaved columns.
template <class Element>
class BlockInFlight {
 public:
  __device__ __forceinline__ void load(const GlobalMatrix<Element>& source, int row, int column) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      raw_[half] = source.template load<4>(row + row_of(2 * half), column + 2 * column_of(0));
    }
  }

  __device__ __forceinline__ Block block(const GlobalMatrix<Element>& source) const {
    const Floats<4> upper = source.widened(raw_[0]);
    const Floats<4> lower = source.widened(raw_[1]);
    return {{upper.at[0], upper.at[2], lower.at[0], lower.at[2],  //
             upper.at[1], upper.at[3], lower.at[1], lower.at[3]}};
  }

 private:
  typename GlobalMatrix<Element>::template Raw<4> raw_[2];
};

// Stores a block with interleaved columns; this lane's two rows go to `rows`.
template <class Element>
__device__ __forceinline__ void store_block(const GlobalMatrix<Element>& target, AlongRows<int> rows,
                                            int column, const Block& block) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const Floats<4> floats{{block.x[i], block.x[i + 4], block.x[i + 1], block.x[i + 5]}};
    target.store(rows[i], column + 2 * column_of(0), floats);
  }
}

// The transpose of a chunk's 64 x 16 strip: four blocks whose rows are its interleaved columns.
template <class Element>
class StripInFlight {
 public:
  __device__ __forceinline__ void load(const GlobalMatrix<Element>& source, int column) {
#pragma unroll
    for (int i = 0; i < 4 * kChunkBlocks; ++i) {
      const int row = i / 4 * kBlock + column_of(i % 2 + (i & 2) * 2);
      raw_[i] = source.template load<2>(row, column + 2 * row_of(0));
    }
  }

  __device__ __forceinline__ Block block(const GlobalMatrix<Element>& source, int index) const {
    return make_block(
        [&](int i) { return source.widened(raw_[4 * index + i % 2 + i / 4 * 2]).at[i / 2 % 2]; });
  }

 private:
  typename GlobalMatrix<Element>::template Raw<2> raw_[4 * kChunkBlocks];
};

// Stores the transpose of a block whose rows are interleaved columns of the target.
template <class Element>
__device__ __forceinline__ void store_transposed(const GlobalMatrix<Element>& target, int row,
                                                 int column, const Block& block) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int i = pair % 2 + pair / 2 * 4;
    target.store(row + column_of(i), column + 2 * row_of(0), Floats<2>{{block.x[i], block.x[i + 2]}});
  }
}

}  // namespace gdn::cuda::portable
