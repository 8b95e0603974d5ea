// The gates of one sequence and value head, with the fused activations applied.
#pragma once

#include "cuda/common/scalars.cuh"

namespace gdn::cuda {

// exp(-100) is zero in float32. Stopping there keeps a reset gate (-1e8, -inf) from swallowing the
// gates after it in a running sum.
inline constexpr float kLowestGate = -100.0F;

struct RawGates {
  uint32_t g = 0;
  uint32_t beta = 0;
  bool real = false;  // a token past the sequence's end leaves the state alone
};

struct Gates {
  float log2_decay;
  float beta;
};

class GateReader {
 public:
  __device__ __forceinline__ GateReader(const ForwardProblem& p, int head) : p_(p), head_(head) {
    if (p.a_log.present()) rate_ = -expf(load_float(p.a_log, p.a_log.offset(head)));
    if (p.dt_bias.present()) bias_ = load_float(p.dt_bias, p.dt_bias.offset(head));
  }

  // `token` counts from the start of the sequence.
  __device__ __forceinline__ RawGates load(const Span& span, int token) const {
    RawGates raw;
    raw.real = token < span.length;
    if (raw.real) {
      const int at = span.begin + token;
      if (p_.g.present()) raw.g = load_bits(p_.g, p_.g.offset(span.batch, at, head_));
      raw.beta = load_bits(p_.beta, p_.beta.offset(span.batch, at, head_));
    }
    return raw;
  }

  __device__ __forceinline__ void prefetch(const Span& span, int token) const {
    if (token >= span.length) return;
    const int at = span.begin + token;
    if (p_.g.present()) prefetch_element(p_.g, p_.g.offset(span.batch, at, head_));
    prefetch_element(p_.beta, p_.beta.offset(span.batch, at, head_));
  }

  __device__ __forceinline__ Gates activate(const RawGates& raw) const {
    float g = widen(raw.g, p_.g.dtype);
    float beta = widen(raw.beta, p_.beta.dtype);
    if (p_.a_log.present()) {
      g += bias_;
      g = rate_ * (g > kSoftplusLinearAbove ? g : log1pf(expf(g)));
    }
    if (p_.beta_sigmoid) beta = __fdividef(p_.beta_factor, 1.0F + fast_exp2(-kLog2E * beta));
    if (g < kLowestGate) g = kLowestGate;
    return raw.real ? Gates{g * kLog2E, beta} : Gates{0, 0};
  }

 private:
  const ForwardProblem& p_;
  int head_;
  float rate_ = 0;
  float bias_ = 0;
};

// What L2 normalisation multiplies rows by, from their squared lengths. A zero row stays zero
// whatever its factor, and gets 0 because the true 1000 could overflow a float16 operand.
__device__ __forceinline__ AlongRows<float> norm_factors(const AlongRows<float>& squares) {
  const auto factor = [](float square) { return square == 0 ? 0 : rsqrtf(square + kNormEpsilon); };
  return {factor(squares.at[0]), factor(squares.at[1])};
}

}  // namespace gdn::cuda
