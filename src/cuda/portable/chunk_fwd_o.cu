// o = scale (exp(g) q h + P v_new),   P = causal q k^T exp(g_i - g_j)
//
// A block takes 64 value columns of one chunk and walks over K in slabs of 64. Four score warps
// put q and k in shared memory and form 16 rows of P each. Four output warps each take a strip of
// 16 columns of h, and last of v_new, straight into registers and form its part of o^T.
//
// Both groups meet at one barrier: after a slab is written, after it is read, and after P is
// written.
#include "cuda/portable/stage.cuh"

namespace gdn::cuda::portable {
namespace {

constexpr int kGroupThreads = kChunkBlocks * kWarpSize;
constexpr int kThreads = 2 * kGroupThreads;
constexpr int kSlab = 64;
constexpr int kValueTile = kChunkBlocks * kBlock;
constexpr int kLargestKeyDim = 256;

struct Shared {
  SharedTile<Split, kChunk, kSlab> q, k;
  SharedTile<Split, kChunk, kChunk> scores;
  alignas(8) float g[kChunk];
  float decay[kChunk];
};

__device__ __forceinline__ void meet() { barrier_sync(1, kThreads); }

template <class Element>
__device__ __forceinline__ void score_warp(const ChunkOutputProblem& p, const Chunk& chunk,
                                           Shared& shared, int warp) {
  const int key_dim = p.shape.key_dim;
  const auto q = chunk.of<Element>(p.q, key_dim);
  const auto k = chunk.of<Element>(p.k, key_dim);
  TileInFlight<Element, kChunk, kSlab, kGroupThreads> next_q, next_k;
  next_q.load(q);
  next_k.load(k);
  if (const int token = threadIdx.x; token < kChunk) {
    shared.g[token] = chunk.scalar(p.g, token);
    shared.decay[token] = expf(shared.g[token]);
  }

  const int row = warp * kBlock;
  Block scores[kChunkBlocks] = {};
  for (int slab = 0; slab < key_dim; slab += kSlab) {
    if (slab > 0) meet();
    next_q.store(q, shared.q);
    next_k.store(k, shared.k);
    meet();
    if (slab + kSlab < key_dim) {
      next_q.load(q, slab + kSlab);
      next_k.load(k, slab + kSlab);
    }
#pragma unroll
    for (int column = 0; column < kSlab; column += kBlock) {
      const Left<Split> queries = shared.q.left(row, column);
#pragma unroll
      for (int j = 0; j < kChunkBlocks; ++j) {
        if (j <= warp) multiply_add(scores[j], queries, shared.k.right_transposed(j * kBlock, column));
      }
    }
  }

  const AlongRows<float> g_query(shared.g + row);
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    if (j > warp) break;
    const AlongColumns<float> g_key(shared.g + j * kBlock);
    shared.scores.store(row, j * kBlock, make_block([&](int i) {
      const float decay = fast_exp2(kLog2E * (g_query[i] - g_key[i]));
      return j < warp || column_of(i) <= row_of(i) ? scores[j].x[i] * decay : 0.0F;
    }));
  }
  meet();
}

template <class Element>
__device__ __forceinline__ void output_warp(const ChunkOutputProblem& p, const Chunk& chunk,
                                            Shared& shared, int tile, int warp) {
  const int key_dim = p.shape.key_dim;
  const int width = min(p.shape.value_dim - tile, kValueTile);
  const auto tile_of = [&](const View<4>& view) {
    return GlobalMatrix<Element>(view, view.offset(chunk.batch, chunk.first_token, chunk.head, tile),
                                 chunk.tokens, width);
  };
  const GlobalMatrix<Element> h(p.h, p.h.offset(chunk.batch, chunk.index, chunk.head, 0, tile),
                                key_dim, width);
  const int column = warp * kBlock;
  StripInFlight<Element> next;
  next.load(h, column);
  const int thread = threadIdx.x % kGroupThreads;
  tile_of(p.v_new).template prefetch<kChunk, kValueTile>(thread, kGroupThreads);
  if (key_dim > kSlab) {
    h.from_row(kSlab).template prefetch<kLargestKeyDim - kSlab, kValueTile>(thread, kGroupThreads);
  }

  Block sums[kChunkBlocks] = {};
  for (int slab = 0; slab < key_dim; slab += kSlab) {
    Left<Split> state[kChunkBlocks];
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) state[j] = to_left<Split>(next.block(h, j));
    next.load(slab + kSlab < key_dim ? h.from_row(slab + kSlab) : tile_of(p.v_new), column);
    if (slab > 0) meet();
    meet();
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
#pragma unroll
      for (int i = 0; i < kChunkBlocks; ++i) {
        multiply_add(sums[i], state[j], shared.q.right_transposed(i * kBlock, j * kBlock));
      }
    }
  }

  Left<Split> values[kChunkBlocks];
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    values[j] = to_left<Split>(next.block(tile_of(p.v_new), j));
    sums[j] = scaled_columns(sums[j], shared.decay + j * kBlock);
  }
  meet();
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
#pragma unroll
    for (int i = j; i < kChunkBlocks; ++i) {
      multiply_add(sums[i], values[j], shared.scores.right_transposed(i * kBlock, j * kBlock));
    }
    store_transposed(tile_of(p.o), j * kBlock, column, scaled(sums[j], p.scale));
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads, std::is_same_v<Element, AnyLayout> ? 1 : 2)
    chunk_output_kernel(const __grid_constant__ ChunkOutputProblem p) {
  Shared& shared = shared_storage<Shared>();
  const int tiles = ceil_div(p.shape.value_dim, kValueTile);
  const Chunk chunk(p.shape, blockIdx.x / tiles);
  const int warp = warp_id();
  if (warp < kChunkBlocks) {
    score_warp<Element>(p, chunk, shared, warp);
  } else {
    output_warp<Element>(p, chunk, shared, blockIdx.x % tiles * kValueTile, warp - kChunkBlocks);
  }
}

}  // namespace

void run(const ChunkOutputProblem& p, const Launch& launch) {
  const DType dtype = p.k.dtype;
  const int keys = p.shape.key_dim;
  const int values = p.shape.value_dim;
  const bool vectorizable = is_vectorizable(p.q, dtype, keys) && is_vectorizable(p.k, dtype, keys) &&
                            is_vectorizable(p.v_new, dtype, values) &&
                            is_vectorizable(p.h, dtype, values) && is_vectorizable(p.o, dtype, values);
  const Grid grid{count_chunks(p.shape) * ceil_div(values, kValueTile), kThreads, sizeof(Shared)};
  with_element(vectorizable, dtype,
               [&]<class Element>(Element) { start<chunk_output_kernel<Element>>(grid, launch, p); });
}

}  // namespace gdn::cuda::portable
