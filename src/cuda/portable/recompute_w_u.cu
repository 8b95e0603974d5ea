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

template <class Element>
__global__ void __launch_bounds__(kThreads, 2)
    recompute_w_u_kernel(const __grid_constant__ StageParams<RecomputeWuProblem> p) {
  using ElementOfA = std::conditional_t<std::is_same_v<Element, AnyLayout>, AnyLayout, float>;
  Shared& shared = shared_storage<Shared>();
  const Chunk chunk(p, blockIdx.x);
  const int strip = chunk.tile * kWarps + warp_id();
  const int key_strips = ceil_div(p.shape.key_dim, kBlock);
  const bool of_keys = strip < key_strips;
  const int column = (of_keys ? strip : strip - key_strips) * kBlock;
  const int columns = of_keys ? p.shape.key_dim : p.shape.value_dim;

  const auto a = chunk.of<ElementOfA>(p.a, chunk.tokens);
  const auto input = chunk.of<Element>(of_keys ? p.k : p.v, columns).from(0, column);
  TileInFlight<ElementOfA, kChunk, kChunk, kThreads> a_tile;
  StripInFlight<Element> input_strip;
  const int token = threadIdx.x;
  const uint32_t g = token < kChunk ? chunk.bits(p.g, token) : 0;
  const uint32_t beta = token < kChunk ? chunk.bits(p.beta, token) : 0;
  a_tile.load(a);
  input_strip.load(input, 0);
  if (token < kChunk) {
    shared.key_factor[token] = widen(beta, p.beta.dtype) * fast_exp2(kLog2E * widen(g, p.g.dtype));
    shared.value_factor[token] = widen(beta, p.beta.dtype);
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
  Block sums[kChunkBlocks] = {};
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    const Block weighted = scaled_columns(input_strip.block(input, j), factors + j * kBlock);
    multiply_add_row(sums, to_left<Split>(weighted),
                     [&](int i) { return shared.a.right_transposed(i * kBlock, j * kBlock); });
  }
  const auto output = chunk.of<Element>(of_keys ? p.w : p.u, columns).from(0, column);
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i) store_transposed(output, i * kBlock, sums[i]);
}

}  // namespace

void run(const RecomputeWuProblem& p, const Launch& launch) {
  const DType dtype = p.k.dtype;
  const bool vectorizable =
      is_vectorizable(p.k, dtype, p.shape.key_dim) && is_vectorizable(p.w, dtype, p.shape.key_dim) &&
      is_vectorizable(p.v, dtype, p.shape.value_dim) &&
      is_vectorizable(p.u, dtype, p.shape.value_dim) && is_vectorizable(p.a, DType::kFloat32, kChunk);
  const int strips = ceil_div(p.shape.key_dim, kBlock) + ceil_div(p.shape.value_dim, kBlock);
  const StageParams params(p, ceil_div(strips, kWarps));
  const Grid grid{params.count(), kThreads, sizeof(Shared)};
  with_element(vectorizable, dtype, [&]<class Element>(Element) {
    start<recompute_w_u_kernel<Element>>(grid, launch, params);
  });
}

}  // namespace gdn::cuda::portable
