// v_new = u - w h,   h' = exp(c_last) h + K^T exp(c_last - c) v_new
//
//   barrier        arrives       waits         guards
//   state_ready    state warps   value warps   h and the decays are written, v is read
//   values_ready   value warps   state warps   v is written, h is read
//
// The chunks of a head run one after another, so the time of one step sets the pace. A thread block
// takes 16 value columns. Each element of w and k is then needed by one warp only. Two groups of
// four warps take turns, and each rounds and loads its next operands during the other's turn:
//
//   value warps   16 tokens each            v_new from h
//   state warps   a quarter of h's rows     h' from v_new
//
// Where shared memory allows, two more warps feed w and k through it. The feeder of w waits at
// state_ready with the value warps, and the feeder of k at values_ready with the state warps.
#include "cuda/stages/chunk_fwd_h_loader.cuh"
#include "cuda/stages/sm90/stages.hpp"

namespace gdn::cuda::portable {
namespace {

constexpr int kGroupThreads = kChunkFrags * kWarpSize;
constexpr int kPrefetchChunks = 4;  // how far ahead of the step L2 is filled
constexpr int kFirstKeys = 1;  // a named barrier, at which the first keys reach the state warps

using Params = StageParams<ChunkStateProblem>;

template <class ElementType, int kKeys, bool kWithFeeders>
struct Shared {
  using Element = ElementType;
  static constexpr int kKeyDim = kKeys;
  static constexpr bool kFed = kWithFeeders;
  static constexpr int kArrivals = 2 * kGroupThreads + (kFed ? kWarpSize : 0);
  static constexpr int kThreads = kArrivals + (kFed ? kWarpSize : 0);
  static constexpr bool kLoadsAhead = portable::kLoadsAhead<Element, kKeyDim>;

  template <Parts kParts>
  using Unfed =
      std::conditional_t<std::is_same_v<Element, AnyLayout> && !kLoadsAhead,
                         GatheredStream<kKeyDim, kParts>, DirectStream<Element, kKeyDim, kParts>>;
  template <Parts kParts>
  using Stream = std::conditional_t<kFed, FedStream<kKeyDim, kParts>, Unfed<kParts>>;
  using Weights = Stream<Parts::kRows>;
  using Keys = Stream<Parts::kColumns>;

  MBarrier state_ready, values_ready;
  typename Weights::Buffer w;
  typename Keys::Buffer k;
  // -h, so that v_new is a plain sum; both axes interleaved
  SharedTile<Bf16x2, kKeyDim, kFragSide> h;
  SharedTile<Bf16x2, kChunk, kFragSide> v;  // -v_new exp(c_last - c), columns interleaved
  float decays[2][kChunk];                  // -exp(c_last - c), for even and odd chunks
};

// The first chunk's w is skipped, since h is zero there. So is the last chunk's k, since the state
// after the last chunk is not an output.
template <class Element>
__device__ __forceinline__ GlobalMatrix<Element> weights_of(const Params& p, const Slice& slice) {
  return slice.of<Element>(p, p.w, p.shape.key_dim).from(kChunk);
}

template <class Element>
__device__ __forceinline__ GlobalMatrix<Element> keys_of(const Params& p, const Slice& slice) {
  return slice.of<Element>(p, p.k, p.shape.key_dim).first_rows((p.chunks.value() - 1) * kChunk);
}

// A Bf16x2 product's three parts summed apart, so that no mma waits for another.
struct PartialSums {
  Frag16 high;
  Frag16 low_high{};
  Frag16 high_low{};

  __device__ __forceinline__ void add(const Left<Bf16x2>& a, const Right<Bf16x2>& b) {
    multiply_add_planes(high, a, 0, b, 0);
    multiply_add_planes(low_high, a, 1, b, 0);
    multiply_add_planes(high_low, a, 0, b, 1);
  }

  __device__ __forceinline__ Frag16 total() const {
    return make_frag([&](int i) { return high.x[i] + (low_high.x[i] + high_low.x[i]); });
  }
};

template <class Shared, class Element = typename Shared::Element, int kKeyDim = Shared::kKeyDim>
__device__ __forceinline__ void value_warp(const Params& p, const Slice& slice, Shared& shared,
                                           int warp) {
  const int row = warp * kFragSide;
  constexpr int kKeyFrags = kKeyDim / kFragSide;
  const int chunks = p.chunks.value();
  // Each of these moves on by a chunk when it is used. Rows past the end may hold stale values, but
  // nothing that they reach is stored.
  auto u = at_lane(slice.of<Element>(p, p.u, p.shape.value_dim).from(row, slice.column));
  typename Shared::Weights w(weights_of<Element>(p, slice), shared.w, warp);
  auto v_new = at_lane(slice.of<Element>(p, p.v_new, p.shape.value_dim).from(row, slice.column));

  FragsInFlight<Element, 1, 1> next_u;
  const auto load_u = [&] {
    next_u.load(u);
    u = u.from(kChunk);
  };
  const auto decays_of = [&](int chunk) {
    return AlongRows<float>(shared.decays[chunk % 2] + row);
  };
  const auto publish_values = [&](int chunk, const Frag16& values, const AlongRows<float>& decays) {
    shared.v.store(row, 0, scaled_rows(values, decays));
    if (chunk + 1 < chunks) shared.values_ready.arrive();
    store_frag(v_new, 0, values);
    v_new = v_new.from(kChunk);
  };

  load_u();
  if (chunks == 1) return store_frag(v_new, 0, next_u.frag(u, 0, 0));
  w.next();
  shared.state_ready.arrive_and_wait();
  publish_values(0, next_u.frag(u, 0, 0), decays_of(0));
  load_u();

  for (int chunk = 1; chunk < chunks; ++chunk) {
    Left<Bf16x2> weights[kKeyFrags];
#pragma unroll
    for (int j = 0; j < kKeyFrags; ++j) weights[j] = w.row_frag(j);
    PartialSums sums{next_u.frag(u, 0, 0)};
    pin(weights);
    if constexpr (Shared::kLoadsAhead) w.next();
    load_u();

    shared.state_ready.arrive_and_wait();
    const AlongRows<float> decays = decays_of(chunk);
#pragma unroll
    for (int j = 0; j < kKeyFrags; ++j) sums.add(weights[j], shared.h.right(j * kFragSide, 0));
    publish_values(chunk, sums.total(), decays);
    if constexpr (!Shared::kLoadsAhead) w.next();
  }
}

// The state warps' side jobs, with two threads for each token: the decays, a chunk ahead, and,
// where no warps feed w and k, filling L2 several chunks ahead. The slices of a head read the same
// w and k, so each fetches only its own 16 columns of them; any columns left over arrive on demand.
template <class Element, bool kPrefetches>
class Lookahead {
 public:
  __device__ __forceinline__ Lookahead(const Params& p, const Slice& slice)
      : p_(p),
        g_({View<3>{p.g.data, p.g.dtype, {0, p.g.stride[1], 0}},
            p.g.offset(slice.batch, 0, slice.head), p.shape.tokens, 1}),
        keys_(slice.of<Element>(p, is_second() ? p.w : p.k, p.shape.key_dim)
                  .from(kChunk + token(), slice.column)),
        u_(slice.of<Element>(p, p.u, p.shape.value_dim).from(kChunk + token(), slice.column)) {
    load_gates();
#pragma unroll 1
    for (int chunk = 1; chunk < kPrefetchChunks; ++chunk) prefetch(chunk - 1);
  }

  // Writes the next chunk's decays, and returns its exp(c_last).
  __device__ __forceinline__ float next_chunk(float* decays) {
    const float last = widen(last_bits_, p_.g.dtype);
    if (!is_second()) decays[token()] = -fast_exp2(kLog2E * (last - widen(bits_, p_.g.dtype)));
    load_gates();
    prefetch(kPrefetchChunks - 2);
    return fast_exp2(kLog2E * last);
  }

 private:
  __device__ __forceinline__ static int token() { return threadIdx.x % kChunk; }
  __device__ __forceinline__ static bool is_second() {
    return threadIdx.x % kGroupThreads >= kChunk;
  }

  __device__ __forceinline__ void load_gates() {
    bits_ = g_.load_bits(token(), 0);
    last_bits_ = g_.load_bits(kChunk - 1, 0);
    g_ = g_.from(kChunk);
  }

  __device__ __forceinline__ void prefetch(int chunks_after_g) {
    if (!kPrefetches) return;
    keys_.prefetch(0, 0);
    const char* other =
        is_second() ? g_.address(chunks_after_g * kChunk + token(), 0) : u_.address(0, 0);
    if (u_.holds(0, 0)) prefetch_to_l2(other);
    keys_ = keys_.from(kChunk);
    u_ = u_.from(kChunk);
  }

  const Params& p_;
  GlobalMatrix<AnyLayout> g_;
  GlobalMatrix<Element> keys_;
  GlobalMatrix<Element> u_;
  uint32_t bits_;
  uint32_t last_bits_;
};

template <class Shared, class Element = typename Shared::Element, int kKeyDim = Shared::kKeyDim>
__device__ __forceinline__ void state_warp(const Params& p, const Slice& slice, Shared& shared,
                                           int warp) {
  constexpr int kOwned = kKeyDim / kFragSide / kChunkFrags;
  const int chunks = p.chunks.value();
  const int row = warp * kOwned * kFragSide;

  // The rows of a fragment are interleaved too, so a lane's two are neighbours.
  const int first_row = row + 2 * row_of(0);
  Frag16 state[kOwned] = {};  // -h
  const int column = slice.column + 2 * column_of(0);
  GlobalMatrix<Element> h(p.h, p.h.offset(slice.batch, 0, slice.head, first_row, column),
                          p.shape.key_dim - first_row, p.shape.value_dim - column);
  const auto store_state = [&] {
#pragma unroll
    for (int m = 0; m < kOwned; ++m) {
      store_frag(h, m * kFragSide, make_frag([&](int i) { return 0.0F - state[m].x[i]; }), 1);
    }
    h.shift_by(p.h.stride[1]);
  };
  store_state();
  if (chunks == 1) return;

  typename Shared::Keys k(keys_of<Element>(p, slice), shared.k, warp);
  k.next();
  Lookahead<Element, !Shared::kFed> lookahead(p, slice);
  float decay = lookahead.next_chunk(shared.decays[0]);
  shared.state_ready.arrive();
  if constexpr (Shared::kFed) barrier_sync(kFirstKeys, kGroupThreads + kWarpSize);

  for (int chunk = 0; chunk + 1 < chunks; ++chunk) {
    Left<Bf16x2> keys[kOwned][kChunkFrags];
#pragma unroll
    for (int m = 0; m < kOwned; ++m) {
#pragma unroll
      for (int j = 0; j < kChunkFrags; ++j) keys[m][j] = k.column_frag(m, j);
    }
#pragma unroll
    for (int m = 0; m < kOwned; ++m) state[m] = scaled(state[m], decay);
    pin(keys);
    if constexpr (Shared::kLoadsAhead) k.next();
    decay = lookahead.next_chunk(shared.decays[(chunk + 1) % 2]);

    shared.values_ready.arrive_and_wait();
    Right<Bf16x2> values[kChunkFrags];
#pragma unroll
    for (int j = 0; j < kChunkFrags; ++j) values[j] = shared.v.right(j * kFragSide, 0);
#pragma unroll
    for (int m = 0; m < kOwned; ++m) {
      PartialSums sums{state[m]};
#pragma unroll
      for (int j = 0; j < kChunkFrags; ++j) sums.add(keys[m][j], values[j]);
      state[m] = sums.total();
      shared.h.store(row + m * kFragSide, 0, state[m]);
    }
    shared.state_ready.arrive();
    store_state();
    if constexpr (!Shared::kLoadsAhead) k.next();
  }
}

template <class Shared>
__global__ void __launch_bounds__(Shared::kThreads, 1)
    chunk_state_kernel(const __grid_constant__ Params p) {
  auto& shared = shared_storage<Shared>();
  const Slice slice(p, kFragSide);
  const int warp = warp_id();
  if (p.chunks.value() > 1) {
    if (threadIdx.x == 0) {
      shared.state_ready.init(Shared::kArrivals);
      shared.values_ready.init(Shared::kArrivals);
    }
    __syncthreads();
  }
  if (warp < kChunkFrags) {
    value_warp(p, slice, shared, warp);
  } else if (warp < 2 * kChunkFrags) {
    state_warp(p, slice, shared, warp - kChunkFrags);
  } else if constexpr (Shared::kFed) {
    if (warp == 2 * kChunkFrags) {
      Shared::Weights::feed(weights_of<float>(p, slice), shared.w, p.chunks.value(),
                            [&](int) { shared.state_ready.arrive_and_wait(); });
    } else {
      Shared::Keys::feed(keys_of<float>(p, slice), shared.k, p.chunks.value(), [&](int i) {
        if (i == 0) return barrier_sync(kFirstKeys, kGroupThreads + kWarpSize);
        shared.values_ready.arrive_and_wait();
      });
    }
  }
}

template <class Element, int kKeyDim>
void start_padded(const ChunkStateProblem& p, const Launch& launch) {
  const Params params(p, ceil_div(p.shape.value_dim, kFragSide));
  const int blocks = p.shape.batch * p.shape.heads * params.tiles.value();
  if constexpr (std::is_same_v<Element, float> && kKeyDim <= 128) {
    // Feeding shortens a step. Once most multiprocessors are busy, L2 sets the pace instead.
    using Fed = Shared<float, kKeyDim, true>;
    if (p.shape.chunks() > 1 && 2 * blocks <= multiprocessors(launch.device) &&
        sizeof(Fed) <= shared_memory_limit(launch.device)) {
      return start<chunk_state_kernel<Fed>>({blocks, Fed::kThreads, sizeof(Fed)}, launch, params);
    }
  }
  using Direct = Shared<Element, kKeyDim, false>;
  start<chunk_state_kernel<Direct>>({blocks, Direct::kThreads, sizeof(Direct)}, launch, params);
}

}  // namespace

void run(const ChunkStateProblem& p, const Launch& launch) {
  if (hopper::try_stage(p, launch)) return;
  const DType dtype = p.k.dtype;
  const int keys = p.shape.key_dim;
  const int values = p.shape.value_dim;
  const bool vectorizable =
      is_vectorizable(p.k, dtype, keys) && is_vectorizable(p.w, dtype, keys) &&
      is_vectorizable(p.u, dtype, values) && is_vectorizable(p.v_new, dtype, values) &&
      is_vectorizable(p.h, dtype, values);
  with_element(vectorizable, dtype, [&]<class Element>(Element) {
    if (keys <= 64) return start_padded<Element, 64>(p, launch);
    if (keys <= 128) return start_padded<Element, 128>(p, launch);
    start_padded<Element, 256>(p, launch);
  });
}

}  // namespace gdn::cuda::portable
