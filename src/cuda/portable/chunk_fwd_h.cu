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

template <int kKeyDim>
struct Shared {
  SharedTile<Split, kKeyDim, kBlock> h;  // rows and columns interleaved
  SharedTile<Split, kChunk, kBlock> v;   // v_new exp(g_last - g), columns interleaved
};

// One head's value columns [column, column + 16).
struct Slice {
  int count;  // of slices in a head
  int index;
  int column;
  int head;
  int batch;

  __device__ __forceinline__ explicit Slice(const StageShape& shape)
      : count(ceil_div(shape.value_dim, kBlock)),
        index(blockIdx.x % count),
        column(index * kBlock),
        head(blockIdx.x / count % shape.heads),
        batch(blockIdx.x / count / shape.heads) {}

  template <class Element>
  __device__ __forceinline__ GlobalMatrix<Element> of(const View<4>& view, int tokens,
                                                      int columns) const {
    return {view, view.offset(batch, 0, head), tokens, columns};
  }

  // A token past the end repeats the last one.
  __device__ __forceinline__ int64_t gate_offset(const ChunkStateProblem& p, int token) const {
    return p.g.offset(batch, min(token, p.shape.tokens - 1), head);
  }
};

// A split product's three parts summed apart, so that no tensor-core instruction waits for another.
struct PartialSums {
  Block high{};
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
template <int kKeyDim>
constexpr bool kLoadsAhead = kKeyDim <= 128;

template <class Element, int kKeyDim>
__device__ __forceinline__ void value_warp(const ChunkStateProblem& p, const Slice& slice,
                                           Shared<kKeyDim>& shared, int row) {
  constexpr int kKeyBlocks = kKeyDim / kBlock;
  const int tokens = p.shape.tokens;
  const auto w = slice.of<Element>(p.w, tokens, p.shape.key_dim);
  const auto u = slice.of<Element>(p.u, tokens, p.shape.value_dim);
  const auto v_new = slice.of<Element>(p.v_new, tokens, p.shape.value_dim);

  BlockInFlight<Element> next_w[kKeyBlocks];
  BlockInFlight<Element> next_u;
  uint32_t next_g[3];  // this lane's two tokens, and the chunk's last
  const auto load_w = [&](int first) {
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) next_w[j].load(w.from_row(first), row, j * kBlock);
  };
  const auto load_u_and_g = [&](int first) {
    next_u.load(u.from_row(first), row, slice.column);
    next_g[0] = load_bits(p.g, slice.gate_offset(p, first + row + row_of(0)));
    next_g[1] = load_bits(p.g, slice.gate_offset(p, first + row + row_of(2)));
    next_g[2] = load_bits(p.g, slice.gate_offset(p, first + kChunk - 1));
  };
  const auto decays_to_end = [&] {
    const float last = widen(next_g[2], p.g.dtype);
    return AlongRows<float>(fast_exp2(kLog2E * (last - widen(next_g[0], p.g.dtype))),
                            fast_exp2(kLog2E * (last - widen(next_g[1], p.g.dtype))));
  };
  const auto hand_over = [&](int first, const Block& values, const AlongRows<float>& decay) {
    if (first + kChunk < tokens) {
      shared.v.store(row, 0, make_block([&](int i) { return values.x[i] * decay[i]; }));
      barrier_arrive(kValuesReady, kThreads);
    }
    store_block(v_new.from_row(first), {row + row_of(0), row + row_of(2)}, slice.column, values);
  };

  // The first chunk meets a zero state.
  load_u_and_g(0);
  if (kChunk < tokens) load_w(kChunk);
  {
    const Block values = next_u.block(u);
    const AlongRows<float> decay = decays_to_end();
    load_u_and_g(kChunk);
    hand_over(0, values, decay);
  }

  for (int first = kChunk; first < tokens; first += kChunk) {
    Left<Split> weights[kKeyBlocks];
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) weights[j] = to_left<Split>(next_w[j].block(w));
    const Block inputs = next_u.block(u);
    const AlongRows<float> decay = decays_to_end();
    if constexpr (kLoadsAhead<kKeyDim>) load_w(first + kChunk);
    load_u_and_g(first + kChunk);

    barrier_sync(kStateReady, kThreads);
    PartialSums sums;
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) sums.add(weights[j], shared.h.right(j * kBlock, 0));
    const Block known = sums.total();
    hand_over(first, make_block([&](int i) { return inputs.x[i] - known.x[i]; }), decay);
    if constexpr (!kLoadsAhead<kKeyDim>) load_w(first + kChunk);
  }
}

// The slices of a head read the same w and k, and share the work of fetching them.
template <class Element, int kKeyDim>
__device__ __forceinline__ void prefetch_chunk(const ChunkStateProblem& p, const Slice& slice,
                                               int first) {
  const int tokens = p.shape.tokens;
  if (first >= tokens) return;
  const int thread = threadIdx.x % kGroupThreads;
  for (const View<4>* view : {&p.w, &p.k}) {
    slice.of<Element>(*view, tokens, p.shape.key_dim)
        .from_row(first)
        .template prefetch<kChunk, kKeyDim>(slice.index * kGroupThreads + thread,
                                            slice.count * kGroupThreads);
  }
  const auto u = slice.of<Element>(p.u, tokens, p.shape.value_dim).from_row(first);
  if (thread >= kChunk) {
    prefetch_element(p.g, slice.gate_offset(p, first + thread - kChunk));
  } else if (u.holds(thread, slice.column)) {
    prefetch_to_l2(u.address(thread, slice.column));
  }
}

template <class Element, int kKeyDim>
__device__ __forceinline__ void state_warp(const ChunkStateProblem& p, const Slice& slice,
                                           Shared<kKeyDim>& shared, int warp) {
  constexpr int kOwned = kKeyDim / kBlock / kChunkBlocks;
  const int tokens = p.shape.tokens;
  const int row = warp * kOwned * kBlock;
  const auto k = slice.of<Element>(p.k, tokens, p.shape.key_dim);

  Block state[kOwned] = {};
  StripInFlight<Element> next_k[kOwned];
  uint32_t next_g;
  const auto load = [&](int first) {
    if (first + kChunk >= tokens) return;  // the state after the last chunk is no output
#pragma unroll
    for (int m = 0; m < kOwned; ++m) next_k[m].load(k.from_row(first), row + m * kBlock);
    next_g = load_bits(p.g, slice.gate_offset(p, first + kChunk - 1));
  };
  const auto store_state = [&](int chunk) {
    const GlobalMatrix<Element> h(p.h, p.h.offset(slice.batch, chunk, slice.head), p.shape.key_dim,
                                  p.shape.value_dim);
#pragma unroll
    for (int m = 0; m < kOwned; ++m) {
      const int upper = row + m * kBlock + 2 * row_of(0);
      store_block(h, {upper, upper + 1}, slice.column, state[m]);
    }
  };

  load(0);
  store_state(0);
#pragma unroll 1
  for (int chunk = 1; chunk < kPrefetchChunks; ++chunk) {
    prefetch_chunk<Element, kKeyDim>(p, slice, chunk * kChunk);
  }
  for (int first = 0; first + kChunk < tokens; first += kChunk) {
    Left<Split> keys[kOwned][kChunkBlocks];
#pragma unroll
    for (int m = 0; m < kOwned; ++m) {
#pragma unroll
      for (int j = 0; j < kChunkBlocks; ++j) keys[m][j] = to_left<Split>(next_k[m].block(k, j));
    }
    const float decay = expf(widen(next_g, p.g.dtype));
    if constexpr (kLoadsAhead<kKeyDim>) load(first + kChunk);
    prefetch_chunk<Element, kKeyDim>(p, slice, first + kPrefetchChunks * kChunk);

    barrier_sync(kValuesReady, kThreads);
    Right<Split> values[kChunkBlocks];
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) values[j] = shared.v.right(j * kBlock, 0);
#pragma unroll
    for (int m = 0; m < kOwned; ++m) {
      PartialSums sums;
#pragma unroll
      for (int j = 0; j < kChunkBlocks; ++j) sums.add(keys[m][j], values[j]);
      const Block update = sums.total();
      state[m] = make_block([&](int i) { return state[m].x[i] * decay + update.x[i]; });
      shared.h.store(row + m * kBlock, 0, state[m]);
    }
    barrier_arrive(kStateReady, kThreads);
    store_state(first / kChunk + 1);
    if constexpr (!kLoadsAhead<kKeyDim>) load(first + kChunk);
  }
}

template <class Element, int kKeyDim>
__global__ void __launch_bounds__(kThreads, 1)
    chunk_state_kernel(const __grid_constant__ ChunkStateProblem p) {
  auto& shared = shared_storage<Shared<kKeyDim>>();
  const Slice slice(p.shape);
  const int warp = warp_id();
  if (warp < kChunkBlocks) {
    value_warp<Element, kKeyDim>(p, slice, shared, warp * kBlock);
  } else {
    state_warp<Element, kKeyDim>(p, slice, shared, warp - kChunkBlocks);
  }
}

template <class Element, int kKeyDim>
void start_padded(const ChunkStateProblem& p, const Launch& launch) {
  const int64_t blocks = int64_t{p.shape.batch} * p.shape.heads * ceil_div(p.shape.value_dim, kBlock);
  start<chunk_state_kernel<Element, kKeyDim>>({blocks, kThreads, sizeof(Shared<kKeyDim>)}, launch, p);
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
