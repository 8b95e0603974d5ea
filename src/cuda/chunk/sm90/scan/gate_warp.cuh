// The warp of a producer that turns gates into a chunk's vectors. A lane has two tokens.
#pragma once

#include "cuda/chunk/sm90/scan/pipeline.cuh"

namespace gdn::cuda::hopper {

__device__ __forceinline__ LaneGates sum_gates(const RuleProblem& p, const GateReader& reader,
                                               const RawGates (&raw)[2]) {
  const float first = reader.log2_decay(p, raw[0]);
  const float through_second = warp_running_sum(first + reader.log2_decay(p, raw[1]));
  const float before = __shfl_up_sync(kAllLanes, through_second, 1);
  return {{(lane_id() == 0 ? 0.0F : before) + first, through_second},
          {reader.beta(p, raw[0]), reader.beta(p, raw[1])}};
}

template <bool kReversed>
__device__ __forceinline__ void fill_gate_vectors(ChunkFactors& factors, const LaneGates& gates,
                                                  float scale) {
  const auto [sums, betas] = gates;
  const float last = __shfl_sync(kAllLanes, sums.y, kWarpSize - 1);
  const float frag_end = __shfl_sync(kAllLanes, sums.y, lane_id() | (kFragSide / 2 - 1));
  const auto mine = [](float* vector) -> float2& {
    return reinterpret_cast<float2*>(vector)[lane_id()];
  };
  const auto times = [](float2 a, float2 b) { return float2{a.x * b.x, a.y * b.y}; };
  const float2 from_start{fast_exp2(sums.x), fast_exp2(sums.y)};
  const float2 to_end{fast_exp2(last - sums.x), fast_exp2(last - sums.y)};
  const float2 to_frag_end{fast_exp2(frag_end - sums.x), fast_exp2(frag_end - sums.y)};
  const float2 columns = kReversed ? float2{1.0F, 1.0F} : betas;
  mine(factors.gate_sum) = sums;
  mine(factors.beta) = betas;
  mine(factors.by_key[ChunkFactors::kColumns]) = columns;
  mine(factors.by_key[ChunkFactors::kFragColumns]) = times(columns, to_frag_end);
  mine(factors.by_key[ChunkFactors::kRead]) = kReversed ? to_end : from_start;
  mine(factors.by_key[ChunkFactors::kWrite]) =
      kReversed ? times({-betas.x, -betas.y}, from_start) : times(betas, to_end);
  mine(factors.query) = times({scale, scale}, from_start);
  if (lane_id() == 0) factors.decay = fast_exp2(last);
  __syncwarp();
}

// In a consumer's block, gates are scattered, slow to arrive and slow to sum, and no register is
// free to wait for them. So this warp, which has the least of the inverse to do, fetches them two
// of its producer's chunks ahead, sums them one ahead, and parks the sums until the buffer is free.
// Here a chunk is named by its place in the sequence.
struct GateWarp {
  ParkedGates& state;
  Tile& scratch;

  __device__ __forceinline__ void begin(const RuleProblem& p, const Task& task, int chunk) const {
    __syncwarp();
    if (lane_id() < 2) {
      const View<3>& view = lane_id() == 0 && p.g.present() ? p.g : p.beta;
      const int64_t first = view.offset(task.span.batch, task.span.begin, task.unit.head);
      state.columns[lane_id()] = {static_cast<const char*>(view.data) + first * bytes_of(view),
                                  view.stride[1] * bytes_of(view)};
    }
    if (lane_id() == 0) state.reader = GateReader(p, task.span, task.unit.head);
    __syncwarp();
    fetch(p, task, chunk);
  }

  template <bool kReversed>
  __device__ __forceinline__ void park(const RuleProblem& p, const Task& task, int chunk) const {
    const int token = chunk * kChunk + 2 * lane_id();
    wait_for_copies<0>();
    const auto bits = [&](int column, int i) {
      const uint32_t before = offset_in_piece(element(task, column, token + i));
      return reinterpret_cast<const uint32_t*>(&landing(column, i))[before / 4] >> before % 4 * 8;
    };
    const auto gates_of = [&](int i) {
      const uint32_t g = bits(0, i);
      return RawGates{p.g.present() ? g : 0, bits(1, i), token + i < task.span.length};
    };
    const RawGates raw[2] = {gates_of(0), gates_of(1)};
    state.lanes[lane_id()] = sum_gates(p, state.reader, raw);
    fetch(p, task, kReversed ? chunk - 2 : chunk + 2);
  }

  __device__ __forceinline__ LaneGates parked() const { return state.lanes[lane_id()]; }

 private:
  __device__ __forceinline__ static int bytes_of(const View<3>& view) {
    return view.dtype == DType::kFloat32 ? 4 : 2;
  }

  __device__ __forceinline__ static uint32_t offset_in_piece(const char* element) {
    return reinterpret_cast<uintptr_t>(element) % sizeof(uint4);
  }

  // Branches would cost more than loads, so a token outside the sequence stands for its last.
  __device__ __forceinline__ const char* element(const Task& task, int column,
                                                 uint32_t token) const {
    const auto [first, step] = state.columns[column];
    return first + min(token, static_cast<uint32_t>(task.span.length - 1)) * step;
  }

  // Starts the loads for park(chunk). Each element comes in the aligned 16 bytes around it, which
  // bypass L1.
  __device__ __forceinline__ void fetch(const RuleProblem& p, const Task& task, int chunk) const {
    const char* sources[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sources[i] = element(task, i / 2, chunk * kChunk + 2 * lane_id() + i % 2);
    wait_for_copies<0>();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t before = offset_in_piece(sources[i]);
      const int bytes = i < 2 && p.g.present() ? bytes_of(p.g) : bytes_of(p.beta);
      copy_async(shared_address(&landing(i / 2, i % 2)), sources[i] - before, before + bytes);
    }
    commit_copies();
  }

  // The top right quarter of a scratch tile lies above the diagonal, and so is unused.
  __device__ __forceinline__ uint4& landing(int column, int i) const {
    return scratch.piece_at(lane_id(), kTileSide / 2 + 8 * (2 * column + i));
  }
};

}  // namespace gdn::cuda::hopper
