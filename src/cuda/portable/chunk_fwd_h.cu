// v_new = u - w h;   h = h exp(g_last) + k^T (v_new exp(g_last - g))
//
// The chunks of a head run one after another, so the time of one step sets the pace. A block takes
// 16 value columns. Each element of w and k is then needed by one warp only, and goes from L2
// straight to its registers. Two groups of four warps take turns, and each rounds and loads its
// next operands during the other's turn:
//
//   value warps   16 tokens each            v_new from h
//   state warps   a quarter of h's rows     h from v_new
//
//   barrier        arrives       waits         guards
//   kStateReady    state warps   value warps   shared.h is written, shared.v is read
//   kValuesReady   value warps   state warps   shared.v is written, shared.h is read
#include "cuda/portable/stage.cuh"

namespace gdn::cuda::portable {
namespace {

constexpr int kGroupThreads = kChunkBlocks * kWarpSize;
constexpr int kThreads = 2 * kGroupThreads;
constexpr int kPrefetchChunks = 4;  // how far ahead of the step L2 is filled
enum Barrier { kStateReady = 1, kValuesReady };

using Params = StageParams<ChunkStateProblem>;

template <int kKeyDim>
struct Shared {
  SharedTile<Split, kKeyDim, kBlock> h;  // -h, so that v_new is a plain sum; both axes interleaved
  SharedTile<Split, kChunk, kBlock> v;   // -v_new exp(g_last - g), columns interleaved
};

// One head's value columns [column, column + 16).
struct Slice {
  int index;
  int column;
  int head;
  int batch;

  __device__ __forceinline__ explicit Slice(const Params& p) {
    const Divisor::Result by_tile = p.tiles.divide(blockIdx.x);
    const Divisor::Result by_head = p.heads.divide(by_tile.quotient);
    index = by_tile.remainder;
    column = index * kBlock;
    head = by_head.remainder;
    batch = by_head.quotient;
  }

  template <class Element>
  __device__ __forceinline__ GlobalMatrix<Element> of(const View<4>& view, int tokens,
                                                      int columns) const {
    return {view, view.offset(batch, 0, head), tokens, columns};
  }
};

// A head's gates. A token past the end repeats the last one.
class GateColumn {
 public:
  __device__ __forceinline__ GateColumn(const Params& p, const Slice& slice)
      : first_(element_address(p.g, p.g.offset(slice.batch, 0, slice.head))),
        step_(p.g.stride[1] * size_of(p.g.dtype)),
        last_token_(p.shape.tokens - 1),
        dtype_(p.g.dtype) {}

  __device__ __forceinline__ const char* address(int token) const {
    return first_ + static_cast<uint32_t>(min(token, last_token_)) * step_;
  }
  __device__ __forceinline__ uint32_t load(int token) const {
    return load_bits_if(address(token), dtype_, true);
  }

 private:
  const char* first_;
  int64_t step_;
  int last_token_;
  DType dtype_;
};

// A split product's three parts summed apart, so that no tensor-core instruction waits for another.
struct PartialSums {
  Block high;
  Block low_high{};
  Block high_low{};

  __device__ __forceinline__ void add(const Left<Split>& a, const Right<Split>& b) {
    multiply_add_planes(high, a, 0, b, 0);
    multiply_add_planes(low_high, a, 1, b, 0);
    multiply_add_planes(high_low, a, 0, b, 1);
  }

  __device__ __forceinline__ Block total() const {
    return make_block([&](int i) { return high.x[i] + (low_high.x[i] + high_low.x[i]); });
  }
};

// Whether registers can hold one chunk's operands while the next one's are loading.
template <class Element, int kKeyDim>
constexpr bool kLoadsAhead = kKeyDim <= (std::is_same_v<Element, AnyLayout> ? 64 : 128);

template <class Element, int kKeyDim>
__device__ __forceinline__ void value_warp(const Params& p, const Slice& slice,
                                           Shared<kKeyDim>& shared, int row) {
  constexpr int kKeyBlocks = kKeyDim / kBlock;
  const int tokens = p.shape.tokens;
  const GateColumn g(p, slice);
  // Each of these moves on by a chunk when it is used.
  auto u = slice.of<Element>(p.u, tokens, p.shape.value_dim).from(row, slice.column);
  auto w = slice.of<Element>(p.w, tokens, p.shape.key_dim).from(kChunk + row);
  auto v_new = slice.of<Element>(p.v_new, tokens, p.shape.value_dim).from(row, slice.column);

  BlockInFlight<Element> next_w[kKeyBlocks];
  BlockInFlight<Element> next_u;
  uint32_t next_g[3];  // this lane's two tokens, and the chunk's last
  const auto load_w = [&] {
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) next_w[j].load(w, j * kBlock);
    w = w.from(kChunk);
  };
  const auto load_u_and_g = [&](int first) {
    next_u.load(u, 0);
    u = u.from(kChunk);
    next_g[0] = g.load(first + row + row_of(0));
    next_g[1] = g.load(first + row + row_of(2));
    next_g[2] = g.load(first + kChunk - 1);
  };
  const auto decays_to_end = [&] {
    const float last = widen(next_g[2], p.g.dtype);
    return AlongRows<float>(-fast_exp2(kLog2E * (last - widen(next_g[0], p.g.dtype))),
                            -fast_exp2(kLog2E * (last - widen(next_g[1], p.g.dtype))));
  };
  const auto hand_over = [&](int first, const Block& values, const AlongRows<float>& decay) {
    if (first + kChunk < tokens) {
      shared.v.store(row, 0, scaled_rows(values, decay));
      barrier_arrive(kValuesReady, kThreads);
    }
    store_block<false>(v_new, 0, values);
    v_new = v_new.from(kChunk);
  };

  // The first chunk meets a zero state.
  load_u_and_g(0);
  load_w();
  hand_over(0, next_u.block(u), decays_to_end());
  load_u_and_g(kChunk);

  for (int first = kChunk; first < tokens; first += kChunk) {
    Left<Split> weights[kKeyBlocks];
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) weights[j] = to_left<Split>(next_w[j].block(w));
    PartialSums sums{next_u.block(u)};
    AlongRows<float> decay = decays_to_end();
    pin(weights);
    pin(decay.at);
    if constexpr (kLoadsAhead<Element, kKeyDim>) load_w();
    load_u_and_g(first + kChunk);

    barrier_sync(kStateReady, kThreads);
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) sums.add(weights[j], shared.h.right(j * kBlock, 0));
    hand_over(first, sums.total(), decay);
    if constexpr (!kLoadsAhead<Element, kKeyDim>) load_w();
  }
}

// Fills L2 ahead of the loads, a chunk with each call. The slices of a head read the same w and k,
// so each fetches only its own 16 columns of them; any columns left over arrive on demand.
template <class Element>
class Prefetcher {
 public:
  __device__ __forceinline__ Prefetcher(const Params& p, const Slice& slice)
      : g_(p, slice),
        token_(kChunk + threadIdx.x % kChunk),
        second_(threadIdx.x % kGroupThreads >= kChunk),
        keys_(slice.of<Element>(second_ ? p.w : p.k, p.shape.tokens, p.shape.key_dim)
                  .from(token_, slice.column)),
        u_(slice.of<Element>(p.u, p.shape.tokens, p.shape.value_dim).from(token_, slice.column)) {}

  __device__ __forceinline__ void next_chunk() {
    keys_.prefetch(0, 0);
    if (u_.holds(0, 0)) prefetch_to_l2(second_ ? g_.address(token_) : u_.address(0, 0));
    keys_ = keys_.from(kChunk);
    u_ = u_.from(kChunk);
    token_ += kChunk;
  }

 private:
  GateColumn g_;
  int token_;
  bool second_;
  GlobalMatrix<Element> keys_;
  GlobalMatrix<Element> u_;
};

template <class Element, int kKeyDim>
__device__ __forceinline__ void state_warp(const Params& p, const Slice& slice,
                                           Shared<kKeyDim>& shared, int warp) {
  constexpr int kOwned = kKeyDim / kBlock / kChunkBlocks;
  const int tokens = p.shape.tokens;
  const int row = warp * kOwned * kBlock;
  const GateColumn g(p, slice);
  // The state after the last chunk is no output, so that chunk's keys are not read.
  auto k = slice.of<Element>(p.k, (p.shape.chunks() - 1) * kChunk, p.shape.key_dim).from(0, row);
  int64_t h_origin = p.h.offset(slice.batch, 0, slice.head, row, slice.column);

  Block state[kOwned] = {};  // -h
  StripInFlight<Element> next_k[kOwned];
  uint32_t next_g;
  const auto load = [&](int first) {
#pragma unroll
    for (int m = 0; m < kOwned; ++m) next_k[m].load(k, m * kBlock);
    k = k.from(kChunk);
    next_g = g.load(first + kChunk - 1);
  };
  const auto store_state = [&] {
    const GlobalMatrix<Element> h(p.h, h_origin, p.shape.key_dim - row, p.shape.value_dim - slice.column);
#pragma unroll
    for (int m = 0; m < kOwned; ++m) {
      store_block<true>(h, m * kBlock, make_block([&](int i) { return 0.0F - state[m].x[i]; }));
    }
    h_origin += p.h.stride[1];
  };

  store_state();
  if (tokens <= kChunk) return;
  load(0);
  Prefetcher<Element> prefetcher(p, slice);
#pragma unroll 1
  for (int chunk = 1; chunk < kPrefetchChunks; ++chunk) prefetcher.next_chunk();

  for (int first = 0; first + kChunk < tokens; first += kChunk) {
    Left<Split> keys[kOwned][kChunkBlocks];
#pragma unroll
    for (int m = 0; m < kOwned; ++m) {
#pragma unroll
      for (int j = 0; j < kChunkBlocks; ++j) keys[m][j] = to_left<Split>(next_k[m].block(k, j));
    }
    const float decay = fast_exp2(kLog2E * widen(next_g, p.g.dtype));
#pragma unroll
    for (int m = 0; m < kOwned; ++m) state[m] = scaled(state[m], decay);
    pin(keys);
    pin(state);
    if constexpr (kLoadsAhead<Element, kKeyDim>) load(first + kChunk);
    prefetcher.next_chunk();

    barrier_sync(kValuesReady, kThreads);
    Right<Split> values[kChunkBlocks];
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) values[j] = shared.v.right(j * kBlock, 0);
#pragma unroll
    for (int m = 0; m < kOwned; ++m) {
      PartialSums sums{state[m]};
#pragma unroll
      for (int j = 0; j < kChunkBlocks; ++j) sums.add(keys[m][j], values[j]);
      state[m] = sums.total();
      shared.h.store(row + m * kBlock, 0, state[m]);
    }
    barrier_arrive(kStateReady, kThreads);
    store_state();
    if constexpr (!kLoadsAhead<Element, kKeyDim>) load(first + kChunk);
  }
}

template <class Element, int kKeyDim>
__global__ void __launch_bounds__(kThreads, 1) chunk_state_kernel(const __grid_constant__ Params p) {
  auto& shared = shared_storage<Shared<kKeyDim>>();
  const Slice slice(p);
  const int warp = warp_id();
  if (warp < kChunkBlocks) {
    value_warp<Element, kKeyDim>(p, slice, shared, warp * kBlock);
  } else {
    state_warp<Element, kKeyDim>(p, slice, shared, warp - kChunkBlocks);
  }
}

template <class Element, int kKeyDim>
void start_padded(const ChunkStateProblem& p, const Launch& launch) {
  const Params params(p, ceil_div(p.shape.value_dim, kBlock));
  const Grid grid{p.shape.batch * p.shape.heads * params.tiles.value(), kThreads, sizeof(Shared<kKeyDim>)};
  start<chunk_state_kernel<Element, kKeyDim>>(grid, launch, params);
}

}  // namespace

void run(const ChunkStateProblem& p, const Launch& launch) {
  const DType dtype = p.k.dtype;
  const int keys = p.shape.key_dim;
  const int values = p.shape.value_dim;
  const bool vectorizable = is_vectorizable(p.k, dtype, keys) && is_vectorizable(p.w, dtype, keys) &&
                            is_vectorizable(p.u, dtype, values) &&
                            is_vectorizable(p.v_new, dtype, values) &&
                            is_vectorizable(p.h, dtype, values);
  with_element(vectorizable, dtype, [&]<class Element>(Element) {
    if (keys <= 64) return start_padded<Element, 64>(p, launch);
    if (keys <= 128) return start_padded<Element, 128>(p, launch);
    start_padded<Element, 256>(p, launch);
  });
}

}  // namespace gdn::cuda::portable
