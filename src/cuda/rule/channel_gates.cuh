// The activation of a raw gate for each key channel, and its derivatives.
#pragma once

#include "core/channel_problem.hpp"
#include "cuda/rule/gate_gradients.cuh"

namespace gdn::cuda {

// The derivatives of a gate by its raw value, and so by dt_bias, and by A_log.
struct GateSlopes {
  float raw;
  float a_log;
};

// For one value head. Below, x is a raw gate plus its channel's bias.
class ChannelActivation {
 public:
  __device__ __forceinline__ ChannelActivation(const ChannelGates& gates, int head)
      : ChannelActivation(gates, head, parameter_of(gates.a_log, head)) {}
  __device__ __forceinline__ ChannelActivation(const ChannelGates& gates, int head, float a_log)
      : gates_(gates), head_(head), rate_(fast_exp2(kLog2E * a_log)) {}

  // If not, the call's gates are logs of decays already.
  __device__ __forceinline__ bool applies() const { return gates_.a_log.present(); }

  __device__ __forceinline__ float bias(int channel, int key_dim) const {
    const View<2>& bias = gates_.dt_bias;
    return widen(load_bits_if(element_address(bias, bias.offset(head_, channel)), bias.dtype,
                              bias.present() && channel < key_dim),
                 bias.dtype);
  }

  // Replaces each x by its gate.
  template <int N>
  __device__ __forceinline__ void activate(float (&x)[N]) const {
    if (gates_.bounded) {
#pragma unroll
      for (float& each : x) each = gates_.lower_bound * sigmoid(rate_ * each);
    } else {
#pragma unroll
      for (float& each : x) each = -rate_ * softplus(each);
    }
  }

  // Both are zero where the gate has saturated, even if x is infinite.
  __device__ __forceinline__ GateSlopes slopes(float x) const {
    if (gates_.bounded) {
      const float e = fast_exp2(-kLog2E * fabsf(rate_ * x));
      const float slope = __fdividef(gates_.lower_bound * rate_ * e, (1 + e) * (1 + e));
      return {slope, slope == 0 ? 0 : slope * x};
    }
    const float g = -rate_ * softplus(x);
    return g < kLowestGate ? GateSlopes{0, 0} : GateSlopes{-rate_ * sigmoid(x), g};
  }

 private:
  const ChannelGates& gates_;
  int head_;
  float rate_;  // exp(A_log)
};

GDN_HOST_DEVICE inline bool wants_parameters(const ChannelGateGradients& gradients) {
  return gradients.d_a_log.present() || gradients.d_dt_bias.present();
}

// The last kernel of a backward pass with channel gates. It sums `terms`, which are
// [segment_capacity(), HV, K] and zero for unused segments, in a fixed order, and zeroes the gates'
// gradients of tokens outside every sequence.
void start_channel_epilogue(const ChannelBackwardProblem& problem, const ParameterTerms* terms,
                            const Launch& launch);

}  // namespace gdn::cuda
