// The backward pass with channel gates has the steps of ../backward.cuh:
//
//   forward.cu                   the states S and residuals E, unless the caller saved them
//   ../gradients/operand.cu      a bfloat16 copy of dO, unless it is bfloat16
//   reverse.cu                   dS' at each segment's end, X, dV and the initial state's gradient
//   sweep/kernel.cu              dQ, dK and the gates' gradients
//   gradients.cu                 the same, for calls that the sweep does not take
//   rule/backward_epilogue.cu    zeros for padding tokens
//   rule/channel_epilogue.cu     the same for the gates, and the gradients of A_log and dt_bias
#pragma once

#include "cuda/chunk/sm80/backward.cuh"
#include "cuda/chunk/sm80/channel/pieces.cuh"
#include "cuda/chunk/sm80/channel/sides.cuh"
#include "cuda/rule/channel_gates.cuh"

namespace gdn::cuda::portable {

// The factors r and p of each chunk of a segment, by Side.
using SegmentNorms = float[kSegmentFrags][kWarpSize];

struct ChannelBackwardParams {
  BackwardProblem problem;
  bool split;  // products are Bf16x2, not BFloat16
  ScanInputs inputs;
  Operand d_o;
  Output d_v;
  View<4> d_gates;  // optional
  Saved saved;
  SegmentMatrices d_states;     // dS'^T, after the segment's last token
  SegmentMatrices d_residuals;  // X^T, up to the chunk of the sequence's last token
  // These two have an entry for each segment and value head.
  SegmentNorms* norms;

  ParameterTerms* parameter_terms;  // K of them; null if no parameter's gradient is wanted
  float* stash;                     // channel_stash_bytes()

  __device__ __forceinline__ int64_t entry(int segment, int head) const {
    return int64_t{segment} * problem.forward.value_heads + head;
  }
};

__device__ __forceinline__ void store_beta_gradient(const BackwardProblem& b, const Span& span,
                                                    int head, int token, const RawGates& raw,
                                                    float d_beta) {
  ParameterTerms none;
  store_gate_gradients(b, span, head, token, raw, 0, d_beta, none);
}

size_t channel_stash_bytes(const RuleProblem& p);
// The scratch that the portable scans need.
size_t channel_scan_bytes(const ChannelBackwardProblem& problem);

// The first needs a sequence, and the second a token as well.
void start_reverse_scan(const ChannelBackwardParams& params, const Launch& launch);
void start_segment_gradients(const ChannelBackwardParams& params, const Launch& launch);

// The sweep needs a GPU with enough shared memory, and a problem that suits it. It moves
// `aligned_channels` at a time.
bool suits_sweep(const ChannelBackwardProblem& problem, int aligned_channels = 2);
bool can_sweep(int device);
void start_sweep(const ChannelBackwardParams& params, const Launch& launch);

// The kernels that another back end may replace. They have `scratch_bytes` at launch.workspace.
struct ChannelBackwardSteps {
  void (*forward)(const ChannelRuleProblem& saving, const Launch& launch);
  void (*reverse)(const ChannelBackwardParams& params, const Launch& launch);
  void (*gradients)(const ChannelBackwardParams& params, const Launch& launch);
  size_t scratch_bytes = 0;
};

ChannelBackwardSteps steps_for(const ChannelBackwardProblem& problem, int device);
size_t workspace_bytes(const ChannelBackwardProblem& problem, size_t scratch_bytes);
void run(const ChannelBackwardProblem& problem, const ChannelBackwardSteps& steps,
         const Launch& launch);

}  // namespace gdn::cuda::portable
