// v_new = u - w h,   h' = exp(c_last) h + K^T exp(c_last - c) v_new
//
//   barrier        arrives           waits             guards
//   full           a copier, TMA     a team            a stage of a ring is written
//   empty          a team's warps    a copier          it is read
//   kStateReady    state teams       a value team      h is written, v is read
//   kValuesReady   a value team      state teams       v and the decay are written, h is read
//
// A thread block takes 8 or 16 value columns of one head, and its two products form a chain through
// all the chunks. w and K^T are the left operands, in registers. Reading one and splitting it into
// its planes takes a warpgroup longer than the product does, so each role has two *teams*:
//
//   value teams   v_new from h     of alternate chunks
//   state teams   h' from v_new    of alternate chunks, or for over 64 keys of 64 rows each
//
// The right operand has its planes side by side, so two wgmmas give all four partial products.
// Columns are interleaved on every axis, as in stages/kernel.cuh.
#include "cuda/stages/sm90/chunk_fwd_h_pipeline.cuh"
#include "cuda/stages/sm90/tensor_maps.hpp"

namespace gdn::cuda::hopper {
namespace states {
namespace {

using portable::Slice;

// A lane's part of 16 rows of a slice, in the order of a fragment's x.
template <int kColumns>
struct Rows {
  float x[kColumns / 2];

  __device__ __forceinline__ Floats<kColumns / 4> run(int half) const {
    Floats<kColumns / 4> floats;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) floats.at[i] = x[i / 2 * 4 + 2 * half + i % 2];
    return floats;
  }

  __device__ __forceinline__ void set_run(int half, const Floats<kColumns / 4>& floats) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) x[i / 2 * 4 + 2 * half + i % 2] = floats.at[i];
  }

  // Writes an Operand, in which `address` is this lane's row for stmatrix.
  __device__ __forceinline__ void publish(uint32_t address) const {
    constexpr int kPairs = kColumns / 4;
    uint32_t words[kPairs / 2][4];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const Rounded<Bf16x2> pair = round_pair<Bf16x2>(x[2 * i], x[2 * i + 1]);
      words[0][i] = pair.plane[0];
      words[(kPairs + i) / 4][(kPairs + i) % 4] = pair.plane[1];
    }
#pragma unroll
    for (int i = 0; i < kPairs / 2; ++i)
      store_matrices<false>(address + i * sizeof(PackedFrag), words[i]);
    publish_to_async_units();
  }
};

// The products with the high plane of a right operand, and with the low one.
template <int kColumns>
struct Sums {
  Rows<kColumns> high, low;

  // The sums become kSign a b, plus themselves if kAdd.
  template <bool kAdd, int kSign, int kSteps, class B>
  __device__ __forceinline__ void start(Left<Bf16x2> (&a)[kSteps], const B& b) {
    wgmma_fence();
    start_step<kAdd, kSign>(a[0].plane[0], b.step(0));
#pragma unroll
    for (int i = 1; i < 2 * kSteps; ++i)
      start_step<true, kSign>(a[i / 2].plane[i % 2], b.step(i / 2));
    wgmma_commit();
  }

 private:
  template <bool kAdd, int kSign>
  __device__ __forceinline__ void start_step(const uint32_t (&a)[4], uint64_t b) {
#define GDN_FOUR(r, i) "+f"(r.x[i]), "+f"(r.x[i + 1]), "+f"(r.x[i + 2]), "+f"(r.x[i + 3])
#define GDN_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}), "n"(kSign)
    if constexpr (kColumns == 8) {
      asm volatile(
          "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7}, "
          "{%8, %9, %10, %11}, %12, %13, %14, 1, 1;"
          : GDN_FOUR(high, 0), GDN_FOUR(low, 0)
          : GDN_INPUTS);
    } else {
      asm volatile(
          "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, "
          "%8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, %21, %22, 1, 1;"
          : GDN_FOUR(high, 0), GDN_FOUR(high, 4), GDN_FOUR(low, 0), GDN_FOUR(low, 4)
          : GDN_INPUTS);
    }
#undef GDN_INPUTS
#undef GDN_FOUR
  }
};

// The token, of eight, that a value team has in this row of its fragments. Neighbouring rows then
// read different banks, both in w's swizzled boxes and in u's plain one.
__device__ __forceinline__ int token_in_row(int row) { return row / 2 ^ row % 2 * 5; }

template <class Shared, int kColumns = Shared::kColumns>
__device__ __forceinline__ void value_warp(const Params& p, const Slice& slice, Shared& shared,
                                           int team, int warp) {
  const int token = warp * kFragSide + token_in_row(lane_id() / 4);
  const int run = lane_id() % 4;
  const int chunks = p.chunks.value();
  auto v_new = slice.of<float>(p, p.v_new, p.shape.value_dim)
                   .from(team * kChunk + token, slice.column + run * kColumns / 4);
  const uint32_t operand =
      shared_address(&shared.v[warp][0].quarter[lane_id() / 8][4 * token_in_row(lane_id() % 8)]);
  const PackedFragRows<kColumns / 8> h(shared.h);
  Cursor<Shared::kStages> cursor{team};
  barrier_sync(kBarriersReady, kWorkingThreads);

#pragma unroll 1
  for (int chunk = team; chunk < chunks; chunk += kTeams, cursor.advance(kTeams)) {
    shared.full[kWeights][cursor.stage].wait(cursor.parity);
    const float* g = shared.g[cursor.stage];
    const float last = g[kChunk - 1];
    AlongRows<float> decays(fast_exp2(kLog2E * (last - g[token])),
                            fast_exp2(kLog2E * (last - g[token + 8])));
    if (threadIdx.x % kWarpgroupThreads == 0)
      shared.decay[chunk % (2 * kTeams)] = fast_exp2(kLog2E * last);
    Sums<kColumns> sums{};
#pragma unroll
    for (int half = 0; half < 2; ++half)
      sums.high.set_run(half, typename Shared::Run(shared.u[cursor.stage][token + 8 * half][run]));

    if (chunk > 0) {
      Left<Bf16x2> weights[Shared::kKeyFrags];
#pragma unroll
      for (int j = 0; j < Shared::kKeyFrags; ++j) {
        const auto& pieces = shared.boxes[kWeights][cursor.stage][j / 2].piece;
        const int place = run ^ token % 8 ^ j % 2 * 4;
        const float4 upper = pieces[token][place], lower = pieces[token + 8][place];
        weights[j] = to_left<Bf16x2>(
            {{upper.x, upper.z, lower.x, lower.z, upper.y, upper.w, lower.y, lower.w}});
      }
      pin(weights);
      pin(sums.high.x);
      pin(sums.low.x);
      pin(decays.at);
      release(shared.empty[kWeights][cursor.stage]);
      barrier_sync(kStateReady + team, Shared::kMeeting);
      sums.template start<true, -1>(weights, h);
      wgmma_await<0>(sums.high.x, sums.low.x, weights);
    } else {
      release(shared.empty[kWeights][cursor.stage]);
    }

    Rows<kColumns> values, decayed;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      values.x[i] = sums.high.x[i] + sums.low.x[i];
      decayed.x[i] = values.x[i] * decays[i];
    }
    decayed.publish(operand);
    if (chunk + 1 < chunks)
      barrier_arrive(kValuesReady + team % Shared::kStateTurns, Shared::kMeeting);
    v_new.store(0, 0, values.run(0));
    v_new.store(8, 0, values.run(1));
    v_new = v_new.from(kTeams * kChunk);
  }
}

// The warp has rows [16 part, 16 part + 16) of h, in every kStateTurns-th chunk from `turn` on.
template <class Shared, int kColumns = Shared::kColumns>
__device__ __forceinline__ void state_warp(const Params& p, const Slice& slice, Shared& shared,
                                           int turn, int part) {
  constexpr int kTurns = Shared::kStateTurns;
  const int thread = threadIdx.x % kWarpgroupThreads;
  const int key = part * kFragSide + 2 * row_of(0);
  const int column = slice.column + lane_id() % 4 * kColumns / 4;
  const int own_key = key - leading_zeros<Shared>(p, slice);
  GlobalMatrix<float> h(p.h, p.h.offset(slice.batch, 0, slice.head, own_key) + column,
                        own_key < 0 ? 0 : p.shape.key_dim - own_key, p.shape.value_dim - column);
  Rows<kColumns> state{};
  const auto store_state = [&] {
    h.store(0, 0, state.run(0));
    h.store(1, 0, state.run(1));
  };
  const auto hand_over = [&] {
    if (kTurns == 1) return;
    shared.state[0][thread] = {state.run(0)};
    shared.state[1][thread] = {state.run(1)};
  };
  if (turn == 0) {
    store_state();
    hand_over();
  }
  h.shift_by((turn + 1) * p.h.stride[1]);
  const uint32_t operand = shared_address(shared.h[part]) + sizeof(uint4) * lane_id();
  const PackedFragRows<kColumns / 8> values(shared.v);
  Cursor<Shared::kStages> cursor{turn};
  barrier_sync(kBarriersReady, kWorkingThreads);

#pragma unroll 1
  for (int chunk = turn; chunk + 1 < p.chunks.value(); chunk += kTurns, cursor.advance(kTurns)) {
    shared.full[kKeys][cursor.stage].wait(cursor.parity);
    const auto& pieces = shared.boxes[kKeys][cursor.stage][part / 2].piece;
    Left<Bf16x2> keys[kTileFrags];
#pragma unroll
    for (int j = 0; j < kTileFrags; ++j) {
      keys[j] = portable::transposed_frag([&](int down) {
        const int row = column_of(0) + down % 2;
        const float4& piece = pieces[j * kFragSide + down / 8 * 8 + row][key / 4 % 8 ^ row];
        const float2 pair = reinterpret_cast<const float2*>(&piece)[key / 2 % 2];
        return Floats<2>{{pair.x, pair.y}};
      });
    }
    pin(keys);
    release(shared.empty[kKeys][cursor.stage]);

    barrier_sync(kValuesReady + turn, Shared::kMeeting);
    Sums<kColumns> sums;
    sums.template start<false, 1>(keys, values);
    const float decay = shared.decay[chunk % (2 * kTeams)];
    if (kTurns > 1) {
      state.set_run(0, typename Shared::Run(shared.state[0][thread]));
      state.set_run(1, typename Shared::Run(shared.state[1][thread]));
    }
    wgmma_await<0>(sums.high.x, sums.low.x, keys);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i)
      state.x[i] = fmaf(decay, state.x[i], sums.high.x[i]) + sums.low.x[i];
    hand_over();
    state.publish(operand);
    barrier_arrive(kStateReady + (chunk + 1) % kTeams, Shared::kMeeting);
    store_state();
    h.shift_by(kTurns * p.h.stride[1]);
  }
}

template <class Shared>
__global__ void __launch_bounds__(kThreads, 1)
    chunk_state_kernel(const __grid_constant__ Params p) {
  constexpr bool kWide = Shared::kStateTurns == 1;  // its value teams need more registers
  Shared& shared = settled_shared_storage<Shared>();
  const Slice slice(p, Shared::kColumns);
  const unsigned warp = warp_id();
  const int warpgroup = warp / kWarpgroupWarps;
  if (warpgroup == 0) {
    if constexpr (kWide) shrink_registers<40>();
    if (warp < 2) copier(p, slice, shared, static_cast<Ring>(warp));
  } else if (warpgroup <= kTeams) {
    if constexpr (kWide) grow_registers<120>();
    value_warp(p, slice, shared, warpgroup - 1, warp % kWarpgroupWarps);
  } else {
    const unsigned index = warp - (1 + kTeams) * kWarpgroupWarps;
    state_warp(p, slice, shared, index / Shared::kKeyFrags, index % Shared::kKeyFrags);
  }
}

template <int kKeyDim, int kColumns>
void start_slices(const ChunkStateProblem& p, const Launch& launch) {
  const StageShape& shape = p.shape;
  const Params params{{p, ceil_div(shape.value_dim, kColumns)},
                      map_floats(p.w, shape, shape.key_dim, kBoxColumns),
                      map_floats(p.k, shape, shape.key_dim, kBoxColumns),
                      map_floats(p.u, shape, shape.value_dim, kColumns)};
  using Storage = Shared<kKeyDim, kColumns>;
  const int blocks = shape.batch * shape.heads * params.tiles.value();
  start<chunk_state_kernel<Storage>>({blocks, kThreads, sizeof(Storage)}, launch, params);
}

// Narrow slices shorten a step, so they are taken while each gets a multiprocessor.
template <int kKeyDim>
void start_padded(const ChunkStateProblem& p, const Launch& launch) {
  const int64_t narrow_slices =
      int64_t{p.shape.batch} * p.shape.heads * ceil_div(p.shape.value_dim, 8);
  narrow_slices <= multiprocessors(launch.device) ? start_slices<kKeyDim, 8>(p, launch)
                                                  : start_slices<kKeyDim, 16>(p, launch);
}

}  // namespace
}  // namespace states

bool try_stage(const ChunkStateProblem& p, const Launch& launch) {
  const StageShape& shape = p.shape;
  const auto suits = [&](const View<4>& view, int columns) {
    return has_float_rows(view, columns) && tokens_suit_tma(view, shape);
  };
  // A single chunk is only copied, which the portable kernel starts on sooner.
  if (shape.chunks() == 1 || shape.key_dim > 2 * kTileSide || !suits(p.k, shape.key_dim) ||
      !suits(p.w, shape.key_dim) || !suits(p.u, shape.value_dim) || !are_floats(p.g) ||
      !has_float_rows(p.v_new, shape.value_dim) || !has_float_rows(p.h, shape.value_dim) ||
      compute_capability(launch.device) != 90) {
    return false;
  }
  shape.key_dim <= kTileSide ? states::start_padded<kTileSide>(p, launch)
                             : states::start_padded<2 * kTileSide>(p, launch);
  return true;
}

}  // namespace gdn::cuda::hopper
