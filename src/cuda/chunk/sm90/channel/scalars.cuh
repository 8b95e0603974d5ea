// Beta, A_log and dt_bias on their way to a producer. TMA cannot follow them, and a load of the
// producer's own would queue behind those of later chunks for a microsecond. So the loader's lanes
// copy the aligned words around them to shared memory, along with the chunk.
#pragma once

#include "cuda/chunk/sm90/channel/pipeline.cuh"

namespace gdn::cuda::hopper::channel {

inline constexpr int kLaneChannels = kChannels / kWarpSize;

// One element of a tensor, or a zero in its place.
class Scalar {
 public:
  template <int Rank, class... Index>
  __device__ __forceinline__ Scalar(uint32_t& word, bool exists, const View<Rank>& view,
                                    Index... index)
      : word_(word),
        address_(element_address(view, view.offset(index...))),
        dtype_(view.dtype),
        exists_(exists) {}

  __device__ __forceinline__ void fetch() const {
    copy_word_async(word_, exists_ ? address_ - before() : static_cast<const void*>(&kZeroInMemory),
                    before() + size_of(dtype_));
  }

  __device__ __forceinline__ uint32_t bits() const { return word_ >> before() * 8; }
  __device__ __forceinline__ float value() const { return widen(bits(), dtype_); }
  __device__ __forceinline__ bool exists() const { return exists_; }

 private:
  __device__ __forceinline__ int before() const {
    return reinterpret_cast<uintptr_t>(address_) & 2;
  }

  uint32_t& word_;
  const char* address_;
  DType dtype_;
  bool exists_;
};

// Of this lane's token.
__device__ __forceinline__ Scalar beta_of(const Params& params, Step step) {
  const Job& job = step.slot().job;
  const Span& span = job.chain.span;
  const int token = job.place * kTokens + lane_id();
  return {step.scalars().beta[lane_id()],
          token < span.length,
          params.problem.beta,
          span.batch,
          span.begin + token,
          job.chain.head};
}

__device__ __forceinline__ Scalar a_log_of(const Params& params, Step step) {
  return {step.scalars().a_log, true, params.gates.a_log, step.slot().job.chain.head};
}

// Of one of this lane's channels.
__device__ __forceinline__ Scalar bias_of(const Params& params, Step step, int index) {
  const View<2>& bias = params.gates.dt_bias;
  const int channel = lane_id() * kLaneChannels + index;
  return {step.scalars().bias[channel], bias.present() && channel < params.problem.key_dim, bias,
          step.slot().job.chain.head, channel};
}

// Called by a whole warp, before the last arrival at `loaded`.
__device__ __forceinline__ void fetch_scalars(const Params& params, Step step) {
  beta_of(params, step).fetch();
  if (params.gates.a_log.present()) {
    if (lane_id() == 0) a_log_of(params, step).fetch();
#pragma unroll 1
    for (int index = 0; index < kLaneChannels; ++index) bias_of(params, step, index).fetch();
  }
  step.slot().loaded.expect_copies();
}

}  // namespace gdn::cuda::hopper::channel
