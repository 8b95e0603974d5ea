// How a preparer fills a stage, and sends off the output that it finds there.
#pragma once

#include "cuda/common/gates.cuh"
#include "cuda/hopper/pipeline.cuh"

namespace gdn::cuda::hopper {

template <int kKeyTiles>
class Loader {
  // The warps with the shortest rows of the triangular work take these jobs.
  static constexpr int kCopierWarp = 0;
  static constexpr int kGateWarp = 1;

 public:
  // `barrier` names the warpgroup's own barrier.
  __device__ __forceinline__ Loader(const ForwardParams& params, int warp, int barrier)
      : params_(params), p_(params.problem), warp_(warp), barrier_(barrier) {}

  __device__ __forceinline__ void load_chunk(Stage& stage, uint32_t parity, const Task& task,
                                             int chunk) const {
    if (warp_ == kGateWarp) {
      load_gates(stage, parity, task, chunk);
    } else {
      stage.done.wait(parity ^ 1);
    }
    if (!params_.aligned_inputs) {
      gather_chunk(stage, task, chunk);
    } else if (warp_ == kCopierWarp && is_elected()) {
      copy_chunk(stage, task, chunk);
    }
    __syncwarp();
    stage.loaded.wait(parity);
  }

  __device__ __forceinline__ void load_summary(Stage& stage, uint32_t parity,
                                               const Summary& summary) const {
    constexpr int kTileBytes = sizeof(summary.m) + sizeof(summary.n);
    flush(stage, parity);
    if (warp_ == kCopierWarp && is_elected()) {
      stage.has_output = false;
      stage.loaded.arrive_expecting(kTileBytes + sizeof(summary.scales));
      load_bytes(stage.summary_m(), summary.m, kTileBytes, stage.loaded);
      load_bytes(&stage.scales, &summary.scales, sizeof(summary.scales), stage.loaded);
      stage.t_ready.arrive();
    }
    if (warp_ == kGateWarp) arrive_as_warp(stage.loaded);
  }

  // Waits for the carriers to leave a stage, and stores their output.
  __device__ __forceinline__ void flush(Stage& stage, uint32_t parity) const {
    stage.done.wait(parity ^ 1);
    if (warp_ == kCopierWarp && is_elected()) store_output(stage);
    __syncwarp();
  }

 private:
  __device__ __forceinline__ void store_output(Stage& stage) const {
    if (!stage.has_output) return;
    Coordinates at = stage.output;
    store_box(params_.o, at, &stage.v[0]);
    at.at[0] += kTileSide;
    store_box(params_.o, at, &stage.v[1]);
    wait_until_stores_have_read();
  }

  __device__ __forceinline__ static void note_output(Stage& stage, const Task& task, int chunk) {
    stage.has_output = chunk >= task.first_output_chunk;
    stage.output = Box::of(task.span, chunk).at(task.unit.head, task.unit.first_value);
  }

  // M is the recurrence from the identity with V = 0, which columns past the last one supply.
  __device__ __forceinline__ int first_value(const Task& task) const {
    return task.start == Task::kIdentity ? p_.value_dim : task.unit.first_value;
  }

  __device__ __forceinline__ void copy_chunk(Stage& stage, const Task& task, int chunk) const {
    const Unit& unit = task.unit;
    const Box box = Box::of(task.span, chunk);
    const bool outputs = chunk >= task.first_output_chunk;
    stage.loaded.arrive_expecting((outputs ? 2 : 1) * kKeyTiles * sizeof(Tile));
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      load_box(&stage.k[i], params_.k, box.at(unit.key_head, i * kTileSide), stage.loaded);
      if (outputs) load_box(&stage.q[i], params_.q, box.at(unit.key_head, i * kTileSide), stage.loaded);
    }
    store_output(stage);
    note_output(stage, task, chunk);
    stage.t_ready.arrive_expecting(sizeof(stage.v));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      load_box(&stage.v[i], params_.v, box.at(unit.head, first_value(task) + i * kTileSide),
               stage.t_ready);
    }

    // This preparer's next chunk will then come from L2.
    if (chunk + 2 >= task.end_chunk) return;
    const Box next = Box::of(task.span, chunk + 2);
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      prefetch_box(params_.k, next.at(unit.key_head, i * kTileSide));
      if (chunk + 2 >= task.first_output_chunk) {
        prefetch_box(params_.q, next.at(unit.key_head, i * kTileSide));
      }
    }
  }

  // What copy_chunk() does, by the whole warpgroup, for strides that TMA cannot follow.
  __device__ __forceinline__ void gather_chunk(Stage& stage, const Task& task, int chunk) const {
    if (warp_ == kCopierWarp && is_elected()) {
      store_output(stage);
      note_output(stage, task, chunk);
    }
    __syncwarp();
    barrier_sync(barrier_, kWarpgroupThreads);
    const int first = chunk * kChunk;
#pragma unroll 1
    for (int tile = 0; tile < 6; ++tile) {  // k, q and v lie one after another
      const bool values = tile >= 4;
      const View<4>& view = values ? p_.v : tile >= 2 ? p_.q : p_.k;
      const int first_column = (values ? first_value(task) : 0) + tile % 2 * kTileSide;
      const int columns = (values ? p_.value_dim : p_.key_dim) - first_column;
      const auto* origin = static_cast<const uint16_t*>(view.data) +
                           view.offset(task.span.batch, task.span.begin + first,
                                       values ? task.unit.head : task.unit.key_head, first_column);
      const bool tokens_adjacent = view.stride[1] == 1;
#pragma unroll 1
      for (int i = threadIdx.x % kWarpgroupThreads; i < kChunk * 8; i += kWarpgroupThreads) {
        const int row = tokens_adjacent ? i % kChunk : i / 8;
        const int column = 8 * (tokens_adjacent ? i / kChunk : i % 8);
        (stage.k + tile)->piece_at(row, column) =
            gather_piece(origin + row * view.stride[1] + column * view.stride[3], view.stride[3],
                         first + row < task.span.length ? columns - column : 0);
      }
    }
    publish_to_async_units();
    barrier_sync(barrier_, kWarpgroupThreads);
    if (warp_ == kCopierWarp && is_elected()) {
      stage.loaded.arrive();
      stage.t_ready.arrive();
    }
  }

  // Two neighbouring tokens for each lane. The loads start before the stage is free.
  __device__ __forceinline__ void load_gates(Stage& stage, uint32_t parity, const Task& task,
                                             int chunk) const {
    const GateReader gates(p_, task.unit.head);
    const int token = chunk * kChunk + 2 * lane_id();
    const RawGates raw[2] = {gates.load(task.span, token), gates.load(task.span, token + 1)};
    if (chunk + 2 < task.end_chunk) {
      gates.prefetch(task.span, token + 2 * kChunk);
      gates.prefetch(task.span, token + 2 * kChunk + 1);
    }
    const Gates first = gates.activate(raw[0]);
    const Gates second = gates.activate(raw[1]);
    const float through_second = warp_running_sum(first.log2_decay + second.log2_decay);
    const float before = __shfl_up_sync(kAllLanes, through_second, 1);
    const float2 sums{(lane_id() == 0 ? 0.0F : before) + first.log2_decay, through_second};
    const float last = __shfl_sync(kAllLanes, through_second, kWarpSize - 1);

    stage.done.wait(parity ^ 1);
    reinterpret_cast<float2*>(stage.gate_sum)[lane_id()] = sums;
    reinterpret_cast<float2*>(stage.beta)[lane_id()] = {first.beta, second.beta};
    reinterpret_cast<float2*>(stage.write)[lane_id()] = {fast_exp2(last - sums.x),
                                                         fast_exp2(last - sums.y)};
    if (lane_id() == 0) stage.decay = fast_exp2(last);
    arrive_as_warp(stage.loaded);
  }

  const ForwardParams& params_;
  const ForwardProblem& p_;
  int warp_;
  int barrier_;
};

}  // namespace gdn::cuda::hopper
