// What backward_epilogue.cu does, for the gradients of channel gates. Block h takes head h.
#include <algorithm>

#include "cuda/rule/channel_gates.cuh"
#include "cuda/rule/padding.cuh"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda {
namespace {

constexpr int kWarps = 32;

struct Params {
  ChannelBackwardProblem problem;
  const ParameterTerms* terms;
};

using WarpSums = ParameterTerms[kWarps][kWarpSize];

// Each warp sums some of the segments, with a lane for each of 32 channels.
__device__ void sum_channel_terms(const Params& params, int head) {
  const RuleProblem& p = params.problem.backward.forward;
  const auto& [d_raw, d_a_log, d_dt_bias] = params.problem.gradients;
  auto& of_warps = shared_storage<WarpSums>();
  const int warp = warp_id();
  float of_a_log = 0;
#pragma unroll 1
  for (int first = 0; first < p.key_dim; first += kWarpSize) {
    const int channel = first + lane_id();
    const int segments = channel < p.key_dim ? segment_capacity(p) : 0;
    ParameterTerms sum;
    for (int segment = warp; segment < segments; segment += kWarps)
      sum += params.terms[(int64_t{segment} * p.value_heads + head) * p.key_dim + channel];
    __syncthreads();
    of_warps[warp][lane_id()] = sum;
    __syncthreads();
    if (warp > 0) continue;
#pragma unroll 4
    for (int other = 1; other < kWarps; ++other) sum += of_warps[other][lane_id()];
    of_a_log += warp_sum(sum.a_log);
    if (d_dt_bias.present() && channel < p.key_dim) {
      store_float(element_address(d_dt_bias, d_dt_bias.offset(head, channel)), d_dt_bias.dtype,
                  sum.dt_bias);
    }
  }
  if (d_a_log.present() && threadIdx.x == 0)
    store_float(element_address(d_a_log, d_a_log.offset(head)), d_a_log.dtype, of_a_log);
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    channel_epilogue_kernel(const __grid_constant__ Params params) {
  const RuleProblem& p = params.problem.backward.forward;
  const ChannelGateGradients& d = params.problem.gradients;
  if (p.cu_seqlens.present() && has_bad_offsets(p)) {
    spoil(d.d_raw, {p.batch, p.tokens, p.value_heads, p.key_dim});
    spoil(d.d_a_log, {p.value_heads});
    spoil(d.d_dt_bias, {p.value_heads, p.key_dim});
    return;
  }
  if (d.d_raw.present()) {
    for_each_padding_token(p, blockIdx.x * kWarps + warp_id(), gridDim.x * kWarps, [&](int token) {
      fill_rows(d.d_raw, 0, token, p.value_heads, p.key_dim, 0.0F);
    });
  }
  if (wants_parameters(d) && blockIdx.x < p.value_heads) sum_channel_terms(params, blockIdx.x);
}

}  // namespace

void start_channel_epilogue(const ChannelBackwardProblem& b, const ParameterTerms* terms,
                            const Launch& launch) {
  const RuleProblem& p = b.backward.forward;
  if (!p.cu_seqlens.present() && !wants_parameters(b.gradients)) return;
  const int blocks = std::max(p.value_heads, multiprocessors(launch.device));
  start<channel_epilogue_kernel>({blocks, kWarps * kWarpSize, sizeof(WarpSums)}, launch,
                                 Params{b, terms});
}

}  // namespace gdn::cuda
