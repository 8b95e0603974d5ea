// o = scale (exp(c) Q h + (Q K^T * G) v_new), where Q K^T * G are the *scores*
//
// A thread block takes 64 value columns of one chunk, and walks over the key columns in slabs of
// 64. All eight warps meet at one barrier: after a slab is written, after it is read, and after the
// scores are written.
//
//   score warps    put Q and K in shared memory, and form 16 rows of the scores each
//   output warps   take 16 columns of h, then of v_new, straight into registers, and form o
#include "cuda/stages/kernel.cuh"
#include "cuda/stages/sm90/stages.hpp"

namespace gdn::cuda::portable {
namespace {

constexpr int kGroupThreads = kChunkFrags * kWarpSize;
constexpr int kThreads = 2 * kGroupThreads;
constexpr int kSlab = 64;
constexpr int kValueTile = kChunkFrags * kFragSide;

struct Shared {
  ChunkTile q, k, scores;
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
  const int token = threadIdx.x % kChunk;
  const uint32_t g = chunk.bits(p.g, token);
  const int row = warp * kFragSide;
  Frag16 scores[kChunkFrags] = {};
  for (int slab = 0; slab < key_dim; slab += kSlab) {
    TileInFlight<Element, kChunk, kSlab, kGroupThreads> queries, keys;
    queries.load(q, slab);
    keys.load(k, slab);
    keep_loads_above();
    if (slab + kSlab < key_dim) {
      q.from(0, slab + kSlab).template prefetch<kChunk, kSlab, kGroupThreads>();
      k.from(0, slab + kSlab).template prefetch<kChunk, kSlab, kGroupThreads>();
    }
    if (slab > 0) {
      meet();
    } else if (threadIdx.x < kChunk) {
      shared.g[token] = widen(g, p.g.dtype);
      shared.decay[token] = fast_exp2(kLog2E * shared.g[token]);
    }
    queries.store(q, shared.q);
    keys.store(k, shared.k);
    meet();
    add_rows_times_transposed(scores, shared.q, row, shared.k);
  }

  const AlongRows<float> g_query(shared.g + row);
#pragma unroll
  for (int j = 0; j < kChunkFrags; ++j) {
    if (j > warp) break;
    const AlongColumns<float> g_key(shared.g + j * kFragSide);
    shared.scores.store(row, j * kFragSide, make_frag([&](int i) {
                          const float decay = fast_exp2(kLog2E * (g_query[i] - g_key[i]));
                          return j < warp || !above_diagonal(i) ? scores[j].x[i] * decay : 0.0F;
                        }));
  }
  meet();
}

template <class Element>
__device__ __forceinline__ void output_warp(const ChunkOutputProblem& p, const Chunk& chunk,
                                            Shared& shared, int warp) {
  const int key_dim = p.shape.key_dim;
  const int column = chunk.tile * kValueTile + warp * kFragSide;
  const auto h = GlobalMatrix<Element>(p.h, p.h.offset(chunk.batch, chunk.index, chunk.head),
                                       key_dim, p.shape.value_dim)
                     .from(0, column);
  const auto v_new = chunk.of<Element>(p.v_new, p.shape.value_dim).from(0, column);
  FragsInFlight<Element, kChunkFrags, 1> strip;
  Right<Bf16x2> operands[kChunkFrags];
  const auto load_strip = [&](const GlobalMatrix<Element>& source) {
    strip = {};
    strip.load(at_lane(source));
    keep_loads_above();
  };
  const auto round_strip = [&](const GlobalMatrix<Element>& source) {
#pragma unroll
    for (int j = 0; j < kChunkFrags; ++j)
      operands[j] = to_right(to_left<Bf16x2>(strip.frag(source, j, 0)));
  };

  Frag16 sums[kChunkFrags] = {};
  for (int slab = 0; slab < key_dim; slab += kSlab) {
    load_strip(h.from(slab));
    const auto next = slab + kSlab < key_dim ? h.from(slab + kSlab) : v_new;
    next.prefetch(lane_id(), 0);
    next.prefetch(kWarpSize + lane_id(), 0);
    if (slab > 0) meet();
    round_strip(h);
    meet();
#pragma unroll
    for (int j = 0; j < kChunkFrags; ++j) add_column_times(sums, shared.q, j, operands[j]);
  }
  load_strip(v_new);

#pragma unroll
  for (int i = 0; i < kChunkFrags; ++i)
    sums[i] = scaled_rows(sums[i], AlongRows<float>(shared.decay + i * kFragSide));
  const auto o = at_lane(chunk.of<Element>(p.o, p.shape.value_dim).from(0, column));
  round_strip(v_new);
  meet();
#pragma unroll
  for (int j = 0; j < kChunkFrags; ++j) {
    add_column_times(sums, shared.scores, j, operands[j], j);
    store_frag(o, j * kFragSide, scaled(sums[j], p.scale));
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads, std::is_same_v<Element, AnyLayout> ? 1 : 2)
    chunk_output_kernel(const __grid_constant__ StageParams<ChunkOutputProblem> p) {
  Shared& shared = shared_storage<Shared>();
  const Chunk chunk(p, blockIdx.x);
  const int warp = warp_id();
  if (warp < kChunkFrags) {
    score_warp<Element>(p, chunk, shared, warp);
  } else {
    output_warp<Element>(p, chunk, shared, warp - kChunkFrags);
  }
}

}  // namespace

void run(const ChunkOutputProblem& p, const Launch& launch) {
  if (hopper::try_stage(p, launch)) return;
  const DType dtype = p.k.dtype;
  const int keys = p.shape.key_dim;
  const int values = p.shape.value_dim;
  const bool vectorizable =
      is_vectorizable(p.q, dtype, keys) && is_vectorizable(p.k, dtype, keys) &&
      is_vectorizable(p.v_new, dtype, values) && is_vectorizable(p.h, dtype, values) &&
      is_vectorizable(p.o, dtype, values);
  const StageParams params(p, ceil_div(values, kValueTile));
  const Grid grid{params.count(), kThreads, sizeof(Shared)};
  with_element(vectorizable, dtype, [&]<class Element>(Element) {
    start<chunk_output_kernel<Element>>(grid, launch, params);
  });
}

}  // namespace gdn::cuda::portable
