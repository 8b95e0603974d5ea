// The gates of one sequence and value head, with the fused activations applied.
#pragma once

#include "cuda/primitives/scalars.cuh"

namespace gdn::cuda {

struct RawGates {
  uint32_t g = 0;
  uint32_t beta = 0;
  bool real = false;  // a token past the sequence's end leaves the state alone
};

// log(1 + exp(x)) within 4 parts in a million.
__device__ __forceinline__ float softplus(float x) {
  const float e = fast_exp2(-kLog2E * fabsf(x));
  const float series = e * (1 + e * (-1 / 2.F + e * (1 / 3.F + e * (-1 / 4.F + e * (1 / 5.F)))));
  return (x < 0 ? 0 : x) + (e < 1 / 16.F ? series : __logf(1 + e));
}

// A head's A_log or dt_bias; zero if the call has none.
__device__ __forceinline__ float parameter_of(const View<1>& view, int head) {
  return view.present() ? widen(load_bits(view, view.offset(head)), view.dtype) : 0.0F;
}

// Tokens count from the start of the sequence.
class GateReader {
 public:
  GateReader() = default;
  __device__ __forceinline__ GateReader(const RuleProblem& p, const Span& span, int head)
      : g_(element_address(p.g, p.g.offset(span.batch, span.begin, head))),
        beta_(element_address(p.beta, p.beta.offset(span.batch, span.begin, head))),
        length_(span.length),
        a_log_(p.a_log.present() ? load_bits(p.a_log, p.a_log.offset(head)) : 0),
        bias_(p.dt_bias.present() ? load_bits(p.dt_bias, p.dt_bias.offset(head)) : 0) {}

  __device__ __forceinline__ RawGates load(const RuleProblem& p, int token) const {
    const bool real = token < length_;
    return {load_bits_if(g_at(p, token), p.g.dtype, real && p.g.present()),
            load_bits_if(beta_at(p, token), p.beta.dtype, real), real};
  }

  __device__ __forceinline__ float log2_decay(const RuleProblem& p, const RawGates& raw) const {
    float g = widen(raw.g, p.g.dtype);
    if (p.a_log.present()) {
      const float rate = fast_exp2(kLog2E * widen(a_log_, p.a_log.dtype));
      g = -rate * softplus(g + widen(bias_, p.dt_bias.dtype));
    }
    return raw.real ? kLog2E * (g < kLowestGate ? kLowestGate : g) : 0;
  }

  __device__ __forceinline__ static float beta(const RuleProblem& p, const RawGates& raw) {
    float beta = widen(raw.beta, p.beta.dtype);
    if (p.beta_sigmoid) beta = __fdividef(p.beta_factor, 1.0F + fast_exp2(-kLog2E * beta));
    return raw.real ? beta : 0;
  }

 private:
  __device__ __forceinline__ const char* g_at(const RuleProblem& p, int token) const {
    return g_ + static_cast<uint32_t>(token) * (p.g.stride[1] * size_of(p.g.dtype));
  }
  __device__ __forceinline__ const char* beta_at(const RuleProblem& p, int token) const {
    return beta_ + static_cast<uint32_t>(token) * (p.beta.stride[1] * size_of(p.beta.dtype));
  }

  const char* g_;
  const char* beta_;
  int length_;
  uint32_t a_log_;
  uint32_t bias_;
};

// What L2 normalisation multiplies a row by, from its squared length. A zero row stays zero
// whatever its factor, and gets 0 because the true 1000 could overflow a float16 operand.
__device__ __forceinline__ float norm_factor(float square) {
  return square == 0 ? 0 : rsqrtf(square + kNormEpsilon);
}

__device__ __forceinline__ AlongRows<float> norm_factors(const AlongRows<float>& squares) {
  return {norm_factor(squares.at[0]), norm_factor(squares.at[1])};
}

}  // namespace gdn::cuda
