// o = scale (exp(c) Q h + (Q K^T * G) v_new), where Q K^T * G are the *scores*
//
//   barrier    arrives        waits          guards
//   kFilled    a loader       the consumer   the loader's tile is written
//   kEmptied   the consumer   a loader       it is read
//
// A *task* is 64 value columns of one chunk. Its inputs are tiles of 64 x 64: Q, K and h for each
// 64 keys, and then v_new. Memory sets the pace, so a thread block stays on its multiprocessor and
// streams through its tasks' tiles, and only the last task's products are not hidden.
//
//   four loaders   take every fourth tile: into registers, and then as two planes to shared memory
//   the consumer   forms the scores and o
#include <algorithm>

#include "cuda/stages/sm90/kernel.cuh"

namespace gdn::cuda::hopper {
namespace {

using portable::Chunk;
using portable::kVector;

constexpr int kLoaders = 4;
constexpr int kThreads = (kLoaders + 1) * kWarpgroupThreads;
constexpr int kLoaderRegisters = 80;
constexpr int kConsumerRegisters = 160;

enum Meeting { kFilled, kEmptied = kFilled + kLoaders };  // one for each loader
constexpr int kMeetingThreads = 2 * kWarpgroupThreads;

enum Input { kQueries, kKeys, kStates, kValues };

struct Sizes {
  StageShape shape;
};

// Every view is [batch, chunk, head, row, column], so that one piece of code loads them all.
struct Params : portable::StageParams<Sizes> {
  View<5> inputs[4], g, o;
  float scale;
};

View<5> by_chunk(const View<4>& view) {
  const auto& [batch, token, head, column] = view.stride;
  return {view.data, view.dtype, {batch, kChunk * token, head, token, column}};
}

using SplitTile = Tile[2];
using SplitRows = Left<BFloat16>[2][kTileFrags];

struct Shared {
  SplitTile tiles[kLoaders];
};

// The part from (row, column) on of a chunk's matrix of rows x columns. No index is negative, which
// shortens the products.
__device__ __forceinline__ GlobalMatrix<float> part_of(const View<5>& view, const Chunk& chunk,
                                                       int row, int column, int rows, int columns) {
  const auto offset = [&](auto... index) { return view.offset(static_cast<uint32_t>(index)...); };
  return {view, offset(chunk.batch, chunk.index, chunk.head, row) + static_cast<uint32_t>(column),
          rows - row, columns - column};
}

__device__ __forceinline__ void loader(const Params& p, Shared& shared, int index) {
  constexpr int kRowThreads = kTileSide / kVector, kRowStep = kWarpgroupThreads / kRowThreads;
  const unsigned tiles = kValues * ceil_div(p.shape.key_dim, kTileSide) + 1;
  const unsigned row = threadIdx.x % kWarpgroupThreads / kRowThreads;
  const unsigned column = threadIdx.x % kRowThreads * kVector;
  uint2* const target =
      reinterpret_cast<uint2*>(&shared.tiles[index][0].piece_at(row, column)) + threadIdx.x % 2;
  unsigned tile = index;
#pragma unroll 1
  for (int task = blockIdx.x; task < p.count();) {
    const Chunk chunk(p, task);
    const int input = tile + 1 == tiles ? kValues : tile % kValues;
    const int first_key = tile / kValues * kTileSide;
    const bool keys_down = input == kStates, keys_across = input < kStates;
    const auto source = part_of(p.inputs[input], chunk, row + (keys_down ? first_key : 0),
                                column + (keys_across ? first_key : chunk.tile * kTileSide),
                                keys_down ? p.shape.key_dim : chunk.tokens,
                                keys_across ? p.shape.key_dim : p.shape.value_dim);
    GlobalMatrix<float>::Raw<kVector> raw[kTileSide / kRowStep] = {};
#pragma unroll
    for (int i = 0; i < kTileSide / kRowStep; ++i) source.load(raw[i], i * kRowStep, 0);
    keep_loads_above();

    if (task != blockIdx.x || tile >= kLoaders) barrier_sync(kEmptied + index, kMeetingThreads);
#pragma unroll
    for (int i = 0; i < kTileSide / kRowStep; ++i) {
      const Floats<kVector> floats = source.widened(raw[i]);
      const auto first = round_pair<Bf16x2>(floats.at[0], floats.at[1]);
      const auto second = round_pair<Bf16x2>(floats.at[2], floats.at[3]);
#pragma unroll
      for (int plane = 0; plane < 2; ++plane) {
        target[(plane * kTileSide + i * kRowStep) * kRowThreads] = {first.plane[plane],
                                                                    second.plane[plane]};
      }
    }
    publish_to_async_units();
    barrier_arrive(kFilled + index, kMeetingThreads);

    tile += kLoaders;
    if (tile >= tiles) {
      tile -= tiles;
      task += gridDim.x;
    }
  }
  barrier_sync(kEmptied + index, kMeetingThreads);
}

// Starts sums += a b, where Operand says over which axis of b.
template <class Operand>
__device__ __forceinline__ void start_split_product(Frag16 (&sums)[kTileFrags], SplitRows& a,
                                                    const SplitTile& b) {
  const Operand high(&b[0]), low(&b[1]);
  start_product<true>(sums, a[1], high);
  start_product<true>(sums, a[0], low);
  start_product<true>(sums, a[0], high);
  wgmma_commit();
}

// A chunk's gates, in the lanes of one warp. They are loaded a task ahead.
class Gates {
 public:
  __device__ __forceinline__ void load(const Params& p, int task) {
    const Chunk chunk(p, task);
    const auto source = part_of(p.g, chunk, lane_id(), 0, task < p.count() ? chunk.tokens : 0, 1);
    source.load(first_, 0, 0);
    source.load(second_, kWarpSize, 0);
  }

  // That of token 16 frag + place.
  __device__ __forceinline__ float at(int frag, int place) const {
    const uint32_t bits = frag < 2 ? first_.word[0] : second_.word[0];
    return __uint_as_float(__shfl_sync(kAllLanes, bits, frag * kFragSide + place));
  }

 private:
  GlobalMatrix<float>::Raw<1> first_{}, second_{};
};

// Neighbouring lanes trade halves, so that each stores four neighbouring columns at once.
__device__ __forceinline__ void store_rows(const Params& p, const Chunk& chunk, int row,
                                           const Frag16 (&sums)[kTileFrags]) {
  const bool odd = lane_id() % 2 != 0;
  const int column = chunk.tile * kTileSide + column_of(0) + (odd ? 6 : 0);
  const auto o = part_of(p.o, chunk, row + row_of(0), column, chunk.tokens, p.shape.value_dim);
#pragma unroll
  for (int i = 0; i < 2 * kTileFrags; ++i) {
    const float* x = sums[i / 2].x + i % 2 * 2;
    const float first = __shfl_xor_sync(kAllLanes, odd ? x[0] : x[4], 1);
    const float second = __shfl_xor_sync(kAllLanes, odd ? x[1] : x[5], 1);
    o.store(i % 2 * 8, i / 2 * kFragSide,
            Floats<kVector>{{odd ? first : x[0], odd ? second : x[1], odd ? x[4] : first,
                             odd ? x[5] : second}});
  }
}

__device__ __forceinline__ void consumer(const Params& p, Shared& shared, int warp) {
  unsigned tiles_taken = 0;
  const auto next_tile = [&] {
    const int index = tiles_taken++ % kLoaders;
    barrier_sync(kFilled + index, kMeetingThreads);
    return index;
  };
  const auto release = [&](int index) { barrier_arrive(kEmptied + index, kMeetingThreads); };
  const int row = warp * kFragSide;
  Gates gates;
  gates.load(p, blockIdx.x);

#pragma unroll 1
  for (int task = blockIdx.x; task < p.count(); task += gridDim.x) {
    const AlongRows<float> g_query(gates.at(warp, row_of(0)), gates.at(warp, row_of(2)));
    Frag16 decays[kTileFrags];  // scale G
#pragma unroll
    for (int j = 0; j < kTileFrags; ++j) {
      const float g_key[] = {gates.at(j, column_of(0)), gates.at(j, column_of(1)),
                             gates.at(j, column_of(4)), gates.at(j, column_of(5))};
      decays[j] = make_frag([&](int i) {
        const float decay = p.scale * fast_exp2(kLog2E * (g_query[i] - g_key[i / 4 * 2 + i % 2]));
        return j * kFragSide + column_of(i) <= row + row_of(i) ? decay : 0.0F;
      });
    }
    pin(decays);
    gates.load(p, task + gridDim.x);

    Frag16 scores[kTileFrags] = {}, sums[kTileFrags] = {};
    SplitRows queries;
    int keys, state;
    const auto start_slab = [&] {
      const int index = next_tile();
      const Tile::FragRow rows(shared.tiles[index][0], warp);
#pragma unroll
      for (int i = 0; i < 2 * kTileFrags; ++i) {
        const int plane = i / kTileFrags, j = i % kTileFrags;
        queries[plane][j] = rows.left<BFloat16>(plane, j);
      }
      keys = next_tile();
      wgmma_acquire(queries, scores, sums);
      start_split_product<TileColumns<>>(scores, queries, shared.tiles[keys]);
      release(index);
      state = next_tile();
      start_split_product<TileRows<>>(sums, queries, shared.tiles[state]);
    };
#pragma unroll 1
    for (int left = p.shape.key_dim; left > kTileSide; left -= kTileSide) {
      start_slab();
      wgmma_await<0>(queries, scores, sums);
      release(keys);
      release(state);
    }
    start_slab();

    wgmma_await<1>(scores);
    SplitRows weights;
#pragma unroll
    for (int j = 0; j < kTileFrags; ++j) {
      const Left<Bf16x2> split =
          to_left<Bf16x2>(make_frag([&](int i) { return scores[j].x[i] * decays[j].x[i]; }));
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[i / 4][j].plane[0][i % 4] = split.plane[i / 4][i % 4];
    }
    pin(weights);
    release(keys);
    wgmma_await<0>(queries, sums);
    release(state);
    const AlongRows<float> decay(p.scale * fast_exp2(kLog2E * g_query.at[0]),
                                 p.scale * fast_exp2(kLog2E * g_query.at[1]));
#pragma unroll
    for (Frag16& frag : sums) frag = scaled_rows(frag, decay);

    const int values = next_tile();
    wgmma_acquire(weights, sums);
    start_split_product<TileRows<>>(sums, weights, shared.tiles[values]);
    const Chunk chunk(p, task);
    wgmma_await<0>(weights, sums);
    release(values);
    store_rows(p, chunk, row, sums);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    chunk_output_kernel(const __grid_constant__ Params p) {
  Shared& shared = settled_shared_storage<Shared>();
  const unsigned warp = warp_id();
  if (warp < kLoaders * kWarpgroupWarps) {
    shrink_registers<kLoaderRegisters>();
    loader(p, shared, warp / kWarpgroupWarps);
  } else {
    grow_registers<kConsumerRegisters>();
    consumer(p, shared, warp % kWarpgroupWarps);
  }
}

}  // namespace

bool try_stage(const ChunkOutputProblem& p, const Launch& launch) {
  const int keys = p.shape.key_dim;
  const int values = p.shape.value_dim;
  if (!has_float_rows(p.q, keys) || !has_float_rows(p.k, keys) || !has_float_rows(p.h, values) ||
      !has_float_rows(p.v_new, values) || !has_float_rows(p.o, values) || !are_floats(p.g) ||
      compute_capability(launch.device) != 90) {
    return false;
  }
  const View<4> g{p.g.data, p.g.dtype, {p.g.stride[0], p.g.stride[1], p.g.stride[2], 1}};
  const Params params{{{p.shape}, ceil_div(values, kTileSide)},
                      {by_chunk(p.q), by_chunk(p.k), p.h, by_chunk(p.v_new)},
                      by_chunk(g),
                      by_chunk(p.o),
                      p.scale};
  const int blocks = std::min(params.count(), multiprocessors(launch.device));
  start<chunk_output_kernel>({blocks, kThreads, sizeof(Shared)}, launch, params);
  return true;
}

}  // namespace gdn::cuda::hopper
