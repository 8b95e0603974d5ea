// w = A (k beta exp(g)),   u = A (v beta)
//
// Memory sets the pace, so every load starts before anything waits. A warp takes a strip of 16
// columns of k or v straight into registers and forms its transposed result, strip^T A^T. Only A,
// which the block's eight warps share, passes through shared memory.
#include "cuda/portable/stage.cuh"

namespace gdn::cuda::portable {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

struct Shared {
  SharedTile<Split, kChunk, kChunk> a;
  alignas(8) float key_factor[kChunk];
  float value_factor[kChunk];
};

GDN_HOST_DEVICE int blocks_per_chunk(const StageShape& shape) {
  return ceil_div(ceil_div(shape.key_dim, kBlock) + ceil_div(shape.value_dim, kBlock), kWarps);
}

template <class Element>
__global__ void __launch_bounds__(kThreads, std::is_same_v<Element, AnyLayout> ? 2 : 3)
    recompute_w_u_kernel(const __grid_constant__ RecomputeWuProblem p) {
  using ElementOfA = std::conditional_t<std::is_same_v<Element, AnyLayout>, AnyLayout, float>;
  Shared& shared = shared_storage<Shared>();
  const Chunk chunk(p.shape, blockIdx.x / blocks_per_chunk(p.shape));
  const int strip = blockIdx.x % blocks_per_chunk(p.shape) * kWarps + warp_id();
  const int key_strips = ceil_div(p.shape.key_dim, kBlock);
  const bool of_keys = strip < key_strips;
  const int column = (of_keys ? strip : strip - key_strips) * kBlock;
  const int columns = of_keys ? p.shape.key_dim : p.shape.value_dim;

  const auto a = chunk.of<ElementOfA>(p.a, chunk.tokens);
  const auto input = chunk.of<Element>(of_keys ? p.k : p.v, columns);
  TileInFlight<ElementOfA, kChunk, kChunk, kThreads> a_tile;
  StripInFlight<Element> input_strip;
  a_tile.load(a);
  input_strip.load(input, column);
  if (const int token = threadIdx.x; token < kChunk) {
    const uint32_t g = chunk.bits(p.g, token);
    const float beta = widen(chunk.bits(p.beta, token), p.beta.dtype);
    shared.key_factor[token] = beta * expf(widen(g, p.g.dtype));
    shared.value_factor[token] = beta;
  }
  a_tile.store(a, shared.a);
  if (chunk.tokens % kVector != 0) {
    // The last vector of each row reached into columns of A that belong to no token.
    __syncthreads();
    const int past = chunk.tokens + threadIdx.x % kVector;
    if (past < kChunk) {
      for (auto& plane : shared.a.plane) plane[threadIdx.x / kVector][past] = 0;
    }
  }
  __syncthreads();
  if (column >= columns) return;

  const float* factors = of_keys ? shared.key_factor : shared.value_factor;
  Left<Split> weighted[kChunkBlocks];
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    weighted[j] = to_left<Split>(scaled_columns(input_strip.block(input, j), factors + j * kBlock));
  }
  const auto output = chunk.of<Element>(of_keys ? p.w : p.u, columns);
#pragma unroll
  for (int row = 0; row < kChunk; row += 2 * kBlock) {
    Block sums[2] = {};
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        multiply_add(sums[i], weighted[j], shared.a.right_transposed(row + i * kBlock, j * kBlock));
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) store_transposed(output, row + i * kBlock, column, sums[i]);
  }
}

}  // namespace

void run(const RecomputeWuProblem& p, const Launch& launch) {
  const DType dtype = p.k.dtype;
  const bool vectorizable =
      is_vectorizable(p.k, dtype, p.shape.key_dim) && is_vectorizable(p.w, dtype, p.shape.key_dim) &&
      is_vectorizable(p.v, dtype, p.shape.value_dim) &&
      is_vectorizable(p.u, dtype, p.shape.value_dim) && is_vectorizable(p.a, DType::kFloat32, kChunk);
  const Grid grid{count_chunks(p.shape) * blocks_per_chunk(p.shape), kThreads, sizeof(Shared)};
  with_element(vectorizable, dtype, [&]<class Element>(Element) {
    start<recompute_w_u_kernel<Element>>(grid, launch, p);
  });
}

}  // namespace gdn::cuda::portable
