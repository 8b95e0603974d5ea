// The five stages, and what their kernels share. docs/algorithm.md derives the equations. With
// G_ij = exp(c_i - c_j) for i >= j, `*` the elementwise product and C = strict_lower(K K^T * G):
//
//   chunk_cumsum.cu      c, the running sum of the gate in a chunk, which later stages take as g
//   chunk_wy_matrix.cu   A = (I + beta C)^-1
//   recompute_w_u.cu     w = A beta exp(c) K        u = A beta V
//   chunk_fwd_h.cu       v_new = u - w h            h' = exp(c_last) h + K^T exp(c_last - c) v_new
//   chunk_fwd_o.cu       o = scale (exp(c) Q h + (Q K^T * G) v_new)
//
// h is the state S before a chunk, and v_new is beta E. Every product has Bf16x2 operands. Each
// file gives its own barriers and warp roles. sm90/ has the last two again, for float32 on Hopper.
//
// Some fragments go between device memory and registers directly. So that a lane's elements are
// neighbours in memory, these hold a matrix's columns *interleaved*: place p of 16 is column
// 2 (p % 8) + p / 8. A product is unchanged as long as both operands order the summed axis alike.
#pragma once

#include "cuda/backends.hpp"
#include "cuda/primitives/divisor.hpp"
#include "cuda/primitives/sm80/shared_tile.cuh"

namespace gdn::cuda::portable {

inline constexpr int kChunkFrags = kChunk / kFragSide;

// A stage's problem, and how its thread blocks are numbered: tiles of columns count fastest, then
// heads, so that thread blocks which run together read neighbouring memory.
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

// The value columns of one head that a thread block of chunk_fwd_h takes through all the chunks.
struct Slice {
  using Params = StageParams<ChunkStateProblem>;

  int column;
  int head;
  int batch;

  __device__ __forceinline__ Slice(const Params& p, int columns) {
    const Divisor::Result by_tile = p.tiles.divide(blockIdx.x);
    const Divisor::Result by_head = p.heads.divide(by_tile.quotient);
    column = by_tile.remainder * columns;
    head = by_head.remainder;
    batch = by_head.quotient;
  }

  template <class Element>
  __device__ __forceinline__ GlobalMatrix<Element> of(const Params& p, const View<4>& view,
                                                      int columns) const {
    return {view, view.offset(batch, 0, head), p.shape.tokens, columns};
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

// Fragments of a matrix on their way to registers, kDown by kAcross of them, with interleaved
// columns.
//
// Each quarter of a warp reads two runs of 64 bytes. Reading a transpose directly would make them
// four runs of 32.
template <class Element, int kDown, int kAcross>
class FragsInFlight {
 public:
  // What lies outside the source is zero, unless an earlier load has left something there.
  __device__ __forceinline__ void load(const GlobalMatrix<Element>& source) {
#pragma unroll
    for (int half = 0; half < 2 * kDown; ++half) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) source.load(raw_[half][j], 8 * half, j * kFragSide);
    }
  }

  __device__ __forceinline__ Frag16 frag(const GlobalMatrix<Element>& source, int i, int j) const {
    const Floats<kVector> upper = source.widened(raw_[2 * i][j]);
    const Floats<kVector> lower = source.widened(raw_[2 * i + 1][j]);
    return {{upper.at[0], upper.at[2], lower.at[0], lower.at[2],  //
             upper.at[1], upper.at[3], lower.at[1], lower.at[3]}};
  }

 private:
  typename GlobalMatrix<Element>::template Raw<kVector> raw_[2 * kDown][kAcross] = {};
};

// Lane 4 g + t has columns 2 g and 2 g + 1 of a transposed fragment. pair(row) gives those two
// elements from `row` rows below the lane's first row.
template <class Function>
__device__ __forceinline__ Left<Bf16x2> transposed_frag(Function pair) {
  return to_left<Bf16x2>(make_frag([&](int e) { return pair(e % 2 + e / 4 * 8).at[e / 2 % 2]; }));
}

// Moves a matrix's origin to this lane's first element, as FragsInFlight and store_frag() expect.
template <class Element>
__device__ __forceinline__ GlobalMatrix<Element> at_lane(const GlobalMatrix<Element>& matrix) {
  return matrix.from(row_of(0), 2 * column_of(0));
}

// Stores a fragment with interleaved columns. The lane's second row goes `rows_apart` below its
// first.
template <class Element>
__device__ __forceinline__ void store_frag(const GlobalMatrix<Element>& target, int row,
                                           const Frag16& frag, int rows_apart = 8) {
  target.store(row, 0, Floats<kVector>{{frag.x[0], frag.x[4], frag.x[1], frag.x[5]}});
  target.store(row + rows_apart, 0, Floats<kVector>{{frag.x[2], frag.x[6], frag.x[3], frag.x[7]}});
}

// sums[i] += left[i] right[i] for i from `first` on, where one of the two is the same for every i.
// Going plane by plane keeps the instructions that wait for each other apart.
template <int kLefts, int kRights>
__device__ __forceinline__ void multiply_add_each(Frag16 (&sums)[kChunkFrags],
                                                  const Left<Bf16x2> (&left)[kLefts],
                                                  const Right<Bf16x2> (&right)[kRights],
                                                  int first = 0) {
  keep_loads_above();
#pragma unroll
  for (int part = 2; part >= 0; --part) {
#pragma unroll
    for (int i = first; i < kChunkFrags; ++i) {
      multiply_add_planes(sums[i], left[i % kLefts], part / 2, right[i % kRights], part % 2);
    }
  }
}

using ChunkTile = SharedTile<Bf16x2, kChunk, kChunk>;

// sums (64 x 16) += the fragments in column j of `a`, from row `first` of fragments down, times b.
__device__ __forceinline__ void add_column_times(Frag16 (&sums)[kChunkFrags], const ChunkTile& a,
                                                 int j, const Right<Bf16x2>& b, int first = 0) {
  Left<Bf16x2> left[kChunkFrags];
#pragma unroll
  for (int i = first; i < kChunkFrags; ++i) left[i] = a.left(i * kFragSide, j * kFragSide);
  multiply_add_each(sums, left, {b}, first);
}

// sums (16 x 64) += the 16 rows of `a` from `row` on, times the transpose of `b`.
__device__ __forceinline__ void add_rows_times_transposed(Frag16 (&sums)[kChunkFrags],
                                                          const ChunkTile& a, int row,
                                                          const ChunkTile& b) {
#pragma unroll
  for (int column = 0; column < kChunk; column += kFragSide) {
    Right<Bf16x2> right[kChunkFrags];
#pragma unroll
    for (int j = 0; j < kChunkFrags; ++j) right[j] = b.right_transposed(j * kFragSide, column);
    multiply_add_each(sums, {a.left(row, column)}, right);
  }
}

}  // namespace gdn::cuda::portable
