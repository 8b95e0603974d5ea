// Rolling windows in an interleaved pool, where a channel's L columns are adjacent. One column of a
// warp's channels is then scattered over 8 L sectors, but all L columns are one run of bytes. So
// the warp brings that run to shared memory, works on it there, and puts it back.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/conv/packed_window.cuh"

namespace gdn::cuda::portable {

// One thread's four channels. Every lane that has channels calls each function.
class StagedWindow {
 public:
  static int shared_bytes(int columns) { return kConvThreads * columns * sizeof(PackedInputs); }

  // `channels_left` counts from this thread's first channel to the last of all.
  __device__ __forceinline__ StagedWindow(int columns, int channels_left)
      : run_(&shared_storage<PackedInputs>() + (threadIdx.x - lane_id()) * columns),
        columns_(columns),
        lanes_(min(lane_id() + channels_left / kPackedChannels, kWarpSize)) {}

  // `first` is the slot's first column of this thread's first channel.
  __device__ __forceinline__ void start_loads(char* first) const {
    meet();
    for_each_piece(first, [](PackedInputs& staged, PackedInputs& stored) {
      __pipeline_memcpy_async(&staged, &stored, sizeof staged);
    });
    __pipeline_commit();
  }

  __device__ __forceinline__ void finish_loads() const {
    __pipeline_wait_prior(0);
    meet();
  }

  __device__ __forceinline__ PackedInputs column(int column) const {
    return {__byte_perm(at(0, column), at(1, column), 0x5410),
            __byte_perm(at(2, column), at(3, column), 0x5410)};
  }

  __device__ __forceinline__ void store_column(int column, const PackedInputs& inputs) const {
#pragma unroll
    for (int c = 0; c < kPackedChannels; ++c) at(c, column) = inputs.words[c / 2] >> c % 2 * 16;
  }

  __device__ __forceinline__ void put_back(char* first) const {
    meet();
    for_each_piece(first, [](PackedInputs& staged, PackedInputs& stored) { stored = staged; });
  }

 private:
  __device__ __forceinline__ void meet() const { __syncwarp(kAllLanes >> (kWarpSize - lanes_)); }

  __device__ __forceinline__ uint16_t& at(int channel, int column) const {
    return reinterpret_cast<uint16_t*>(run_ + lane_id() * columns_)[channel * columns_ + column];
  }

  template <class Function>
  __device__ __forceinline__ void for_each_piece(char* first, Function function) const {
    PackedInputs* stored = reinterpret_cast<PackedInputs*>(first) - lane_id() * columns_;
#pragma unroll 2
    for (int piece = lane_id(); piece < lanes_ * columns_; piece += lanes_)
      function(run_[piece], stored[piece]);
  }

  PackedInputs* run_;
  int columns_;
  int lanes_;
};

// Whether a call has such a pool, and otherwise suits packed windows.
inline bool has_staged_windows(const ConvProblem& p) {
  const View<3>& pool = p.initial_state;
  if (!p.rolls() || pool.stride[2] != 1 || pool.stride[1] != kUsualWidth - 2 + p.most_drafts)
    return false;
  ConvProblem unrolled = p;
  unrolled.accepted = {};
  unrolled.initial_state.stride[1] = unrolled.final_state.stride[1] = p.state_length;
  return has_packed_windows(unrolled);
}

}  // namespace gdn::cuda::portable
