// The fused options, for a lane's two channels of a run: raw gates, beta, the scale and the L2
// norm.
#pragma once

#include "cuda/chunk/sm80/channel/sweep/jobs.cuh"

namespace gdn::cuda::portable::sweep {

class RunGates {
 public:
  // The lane's channels are `first` and `first + apart`.
  __device__ __forceinline__ RunGates(const Params& params, const Job& job, int first, int apart)
      : backward_(params.backward),
        key_dim_(backward_.problem.forward.key_dim),
        first_(first),
        apart_(apart),
        activation_(backward_.inputs.gates, job.head),
        bias_(activation_.bias(first, key_dim_), activation_.bias(first + apart, key_dim_)) {}

  __device__ __forceinline__ bool are_raw() const { return activation_.applies(); }

  // Replaces the gates, as the call has them, by their decays. The run has `count` tokens.
  __device__ __forceinline__ void to_decays(Columns& columns, int count) const {
    if (are_raw()) {
      float x[2 * kRun];
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) x[i] = columns[i % 2].a.at[i / 2] + bias_.at[i % 2];
      activation_.activate(x);
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) columns[i % 2].a.at[i / 2] = i / 2 < count ? x[i] : 0;
    }
#pragma unroll
    for (auto& column : columns) {
#pragma unroll
      for (float& a : column.a.at) a = fast_exp2(kLog2E * a);
    }
  }

  // Takes dg back to the raw gates, and adds the run's terms to the parameters' gradients.
  __device__ __forceinline__ void undo_activation(Gradients& d, const Runs& raw, int count,
                                                  const Job& job) const {
    ParameterTerms terms[2];
    const auto apply = [&] {
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) {
        const GateSlopes slopes = activation_.slopes(raw[i % 2].at[i / 2] + bias_.at[i % 2]);
        float& d_g = d[i % 2].g.at[i / 2];
        if (i / 2 < count) terms[i % 2] += {d_g * slopes.a_log, d_g * slopes.raw};
        d_g *= slopes.raw;
      }
    };
    // Each form of gate gets a loop of its own, with no branch in it.
    backward_.inputs.gates.bounded ? apply() : apply();
    if (backward_.parameter_terms == nullptr) return;

    // One thread adds all of a channel's terms, so their order is fixed. Atomics spare it the wait.
    const AlongRows<float> a_log = over_quad({terms[0].a_log, terms[1].a_log});
    const AlongRows<float> dt_bias = over_quad({terms[0].dt_bias, terms[1].dt_bias});
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const int channel = first_ + c * apart_;
      if (own_run() != 0 || channel >= key_dim_) continue;
      ParameterTerms& sums = backward_.parameter_terms[job.entry * key_dim_ + channel];
      atomicAdd(&sums.a_log, a_log.at[c]);
      atomicAdd(&sums.dt_bias, dt_bias.at[c]);
    }
  }

 private:
  const ChannelBackwardParams& backward_;
  const int key_dim_, first_, apart_;
  const ChannelActivation activation_;
  const AlongRows<float> bias_;
};

// beta r and scale p for a segment's tokens, by Side.
struct alignas(16) TokenFactors {
  float of_run[kSides][kChunks * kRuns][kRun];

  // Sets a token's factor, and returns its r or p.
  __device__ __forceinline__ float set(const Params& params, const Job& job, int side, int token,
                                       const RawGates& raw_beta) {
    const RuleProblem& p = params.backward.problem.forward;
    float norm = 1;
    if (p.normalize_qk && raw_beta.real)
      norm =
          params.backward.norms[job.entry][token / kFragSide][side * kFragSide + token % kFragSide];
    of_run[side][token / kRun][token % kRun] =
        norm * (side == kKeys ? GateReader::beta(p, raw_beta) : p.scale);
    return norm;
  }

  __device__ __forceinline__ void apply(Run& first, Run& second, int side, int chunk) const {
    const Run factor = floats_at(of_run[side][chunk * kRuns + own_run()]);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      first.at[i] *= factor.at[i];
      second.at[i] *= factor.at[i];
    }
  }
};

using TokenNorms = float[kSides][kSegment];  // r and p

// The L2 norm's own gradient: for a row x with factor r, dx -= r^2 (x dx^T) x. The product is the
// same with and without TokenFactors.
class RadialParts {
 public:
  using Shares = float2[kWarps][kWarpSize];

  RadialParts() = default;

  // meet() is a barrier of the eight warps.
  template <class Function>
  __device__ __forceinline__ RadialParts(const Gradients& d, const Columns& columns, Shares& shares,
                                         const TokenNorms& of_segment, int chunk, Function meet) {
    float parts[kSides * kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      parts[kKeys * kRun + i] =
          columns[0].k.at[i] * d[0].k.at[i] + columns[1].k.at[i] * d[1].k.at[i];
      parts[kQueries * kRun + i] =
          columns[0].q.at[i] * d[0].q.at[i] + columns[1].q.at[i] * d[1].q.at[i];
    }
    // Each exchange halves the sums that a lane is left with.
#pragma unroll
    for (int half = kRun; half > 1; half /= 2) {
      const bool upper = (lane_id() & 2 * half) != 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i >= half) continue;
        const float low = parts[i], high = parts[i + half];
        parts[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, 2 * half);
      }
    }
    shares[threadIdx.x / kWarpSize][lane_id()] = {parts[0], parts[1]};
    const float* norms =
        &of_segment[lane_id() / 16][chunk * kTokens + own_run() * kRun + lane_id() / 4 % 4 * 2];
    const float2 norm{norms[0], norms[1]};
    meet();
    float2 sum{};
#pragma unroll
    for (const auto& of_warp : shares)
      sum = {sum.x + of_warp[lane_id()].x, sum.y + of_warp[lane_id()].y};
    factors_ = {-sum.x * norm.x * norm.x, -sum.y * norm.y * norm.y};
  }

  // x is as the call has it.
  __device__ __forceinline__ void remove(Run& first, Run& second, const Runs& x, int side) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float factor = __shfl_sync(kAllLanes, i % 2 == 0 ? factors_.x : factors_.y,
                                       side * 16 + i / 2 * kRuns + own_run());
      first.at[i] += factor * x[0].at[i];
      second.at[i] += factor * x[1].at[i];
    }
  }

 private:
  // -r^2 (x dx^T). Lane 4 g + t has those of pair g % 4 in run t, on side g / 4.
  float2 factors_{};
};

// dk or dq, by Side.
__device__ __forceinline__ Run& side_of(ColumnGradients<kRun>& d, int side) {
  return side == kKeys ? d.k : d.q;
}

}  // namespace gdn::cuda::portable::sweep
