// The warp of a preparer that turns gates into the vectors of a stage. A lane has two tokens.
//
// Gates are scattered, slow to arrive and slow to sum. So this warp, which has the least of the
// inverse to do, works one of its preparer's chunks ahead and parks the sums until the stage is free.
#pragma once

#include "cuda/common/gates.cuh"
#include "cuda/hopper/pipeline.cuh"

namespace gdn::cuda::hopper {

class GateWarp {
 public:
  struct Loaded {
    RawGates token[2];
  };

  __device__ __forceinline__ void begin(const ForwardProblem& p, const Task& task) {
    __syncwarp();
    if (lane_id() == 0) reader_ = GateReader(p, task.span, task.unit.head);
    __syncwarp();
  }

  __device__ __forceinline__ Loaded load(const ForwardProblem& p, int chunk) const {
    const GateReader reader = reader_;
    const int token = chunk * kChunk + 2 * lane_id();
    return {{reader.load(p, token), reader.load(p, token + 1)}};
  }

  __device__ __forceinline__ void park(const ForwardProblem& p, const Loaded& raw) {
    const float first = reader_.log2_decay(p, raw.token[0]);
    const float through_second = warp_running_sum(first + reader_.log2_decay(p, raw.token[1]));
    const float before = __shfl_up_sync(kAllLanes, through_second, 1);
    parked_[lane_id()] = {{(lane_id() == 0 ? 0.0F : before) + first, through_second},
                          {reader_.beta(p, raw.token[0]), reader_.beta(p, raw.token[1])}};
    __syncwarp();
  }

  __device__ __forceinline__ void fill(Stage& stage) const {
    const auto [sums, betas] = parked_[lane_id()];
    const float last = parked_[kWarpSize - 1].sums.y;
    const float block_end = parked_[lane_id() | (kBlock / 2 - 1)].sums.y;
    const auto mine = [](float* vector) -> float2& { return reinterpret_cast<float2*>(vector)[lane_id()]; };
    mine(stage.gate_sum) = sums;
    mine(stage.beta) = betas;
    mine(stage.write) = {fast_exp2(last - sums.x), fast_exp2(last - sums.y)};
    mine(stage.to_block_end) = {fast_exp2(block_end - sums.x), fast_exp2(block_end - sums.y)};
    if (lane_id() == 0) stage.decay = fast_exp2(last);
  }

 private:
  struct alignas(16) Parked {
    float2 sums;
    float2 betas;
  };

  Parked parked_[kWarpSize];
  GateReader reader_;
};

}  // namespace gdn::cuda::hopper
