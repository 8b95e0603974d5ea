// The host side of Hopper's backward pass with channel gates. It has the steps and the workspace of
// sm80/channel/backward.cuh, and replaces each step that it has a faster kernel for.
#include <algorithm>

#include "cuda/backends.hpp"
#include "cuda/chunk/sm90/channel/scan.hpp"
#include "cuda/chunk/sm90/channel_gradients/kernel.hpp"

namespace gdn::cuda::hopper {
namespace {

void start_hopper_reverse(const portable::ChannelBackwardParams& params, const Launch& launch) {
  channel::start_reverse(params.problem, params.inputs.gates, {params.d_states, params.d_residuals},
                         reinterpret_cast<float*>(params.norms), launch);
}

portable::ChannelBackwardSteps steps_for(const ChannelBackwardProblem& problem, int device) {
  portable::ChannelBackwardSteps steps = portable::steps_for(problem, device);
  const RuleProblem& p = problem.backward.forward;
  if (hopper::declines(ChannelRuleProblem{p, problem.gates}, device) == nullptr)
    steps.forward = hopper::run;
  if (channel::suits_reverse(problem, device)) steps.reverse = start_hopper_reverse;
  steps.scratch_bytes = std::max(steps.scratch_bytes, channel::scan_bytes(p));
  if (suits_channel_sweep(problem)) steps.gradients = start_channel_sweep;
  return steps;
}

}  // namespace

std::string describe(const ChannelBackwardProblem& problem, int device) {
  const auto kind = [](bool suits) { return std::string(suits ? "wgmma" : "portable"); };
  return "the " + kind(channel::suits_reverse(problem, device)) + " reverse scan, and the " +
         kind(suits_channel_sweep(problem)) + " gradient kernel";
}

const char* declines(const ChannelBackwardProblem& problem, int device) {
  const RuleProblem& p = problem.backward.forward;
  if (compute_capability(device) != 90) return "it needs compute capability 9.0";
  if (p.q.dtype == DType::kFloat32 || p.k.dtype != p.q.dtype || p.v.dtype != p.q.dtype)
    return "it needs q, k and v all in bfloat16 or all in float16";
  return p.key_dim <= 128 ? nullptr : "it needs K of at most 128";
}

size_t workspace_bytes(const ChannelBackwardProblem& problem) {
  return portable::workspace_bytes(problem,
                                   hopper::steps_for(problem, current_device()).scratch_bytes);
}

void run(const ChannelBackwardProblem& problem, const Launch& launch) {
  portable::run(problem, hopper::steps_for(problem, launch.device), launch);
}

}  // namespace gdn::cuda::hopper
