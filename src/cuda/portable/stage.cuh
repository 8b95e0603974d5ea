// What the stage kernels share: their chunks, their choice of element type, and blocks that go
// between device memory and registers directly.
//
// So that a lane's elements are neighbours in memory, those blocks hold a matrix's columns
// *interleaved*: place p of 16 is column 2 (p % 8) + p / 8. A product does not care, as long as
// both operands order the summed axis alike.
#pragma once

#include "cuda/backends.hpp"
#include "cuda/common/divisor.hpp"
#include "cuda/portable/shared_tile.cuh"

namespace gdn::cuda::portable {

inline constexpr int kChunkBlocks = kChunk / kBlock;

// A stage's problem, and how its blocks are numbered: tiles of columns count fastest, then heads, so
// that blocks which run together read neighbouring memory.
template <class Problem>
struct StageParams : Problem {
  Divisor tiles, heads, chunks;

  StageParams(const Problem& p, int tiles_in_head)
      : Problem(p), tiles(tiles_in_head), heads(p.shape.heads), chunks(p.shape.chunks()) {}

  GDN_HOST_DEVICE int count() const {
    return this->shape.batch * chunks.value() * heads.value() * tiles.value();
  }
};

// One tile of one chunk of one head.
struct Chunk {
  int batch;
  int index;
  int head;
  int tile;
  int first_token;
  int tokens;

  template <class Problem>
  __device__ __forceinline__ Chunk(const StageParams<Problem>& p, int number) {
    const Divisor::Result by_tile = p.tiles.divide(number);
    const Divisor::Result by_head = p.heads.divide(by_tile.quotient);
    const Divisor::Result by_chunk = p.chunks.divide(by_head.quotient);
    batch = by_chunk.quotient;
    index = by_chunk.remainder;
    head = by_head.remainder;
    tile = by_tile.remainder;
    first_token = index * kChunk;
    tokens = min(p.shape.tokens - first_token, kChunk);
  }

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
  __device__ __forceinline__ void load(const GlobalMatrix<Element>& source, int column) {
    const auto mine = source.from(row_of(0), 2 * column_of(0));
    raw_[0] = mine.template load<4>(0, column);
    raw_[1] = mine.template load<4>(8, column);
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

// Stores a block with interleaved columns, and with interleaved rows too if kBothAxes.
template <bool kBothAxes, class Element>
__device__ __forceinline__ void store_block(const GlobalMatrix<Element>& target, int row,
                                            const Block& block) {
  const auto mine = target.from((kBothAxes ? 2 : 1) * row_of(0), 2 * column_of(0));
  mine.store(row, 0, Floats<4>{{block.x[0], block.x[4], block.x[1], block.x[5]}});
  mine.store(row + (kBothAxes ? 1 : 8), 0, Floats<4>{{block.x[2], block.x[6], block.x[3], block.x[7]}});
}

// The transpose of a chunk's 64 x 16 strip: four blocks whose rows are its interleaved columns.
template <class Element>
class StripInFlight {
 public:
  __device__ __forceinline__ void load(const GlobalMatrix<Element>& source, int column) {
    const auto mine = source.from(column_of(0), 2 * row_of(0));
#pragma unroll
    for (int i = 0; i < 4 * kChunkBlocks; ++i) raw_[i] = mine.template load<2>(i / 2 * 8 + i % 2, column);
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
                                                 const Block& block) {
  const auto mine = target.from(column_of(0), 2 * row_of(0));
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int i = pair % 2 + pair / 2 * 4;
    mine.store(row + pair / 2 * 8 + pair % 2, 0, Floats<2>{{block.x[i], block.x[i + 2]}});
  }
}

}  // namespace gdn::cuda::portable
