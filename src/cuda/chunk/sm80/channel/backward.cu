#include "cuda/chunk/sm80/channel/backward.cuh"

#include "cuda/backends.hpp"
#include "cuda/chunk/sm80/forward.hpp"
#include "cuda/runtime/workspace.hpp"

namespace gdn::cuda::portable {
namespace {

// Where each part of the workspace starts.
struct WorkspaceLayout {
  int planes;
  size_t terms_bytes;
  size_t saved, d_o, d_states, d_residuals, norms, parameter_terms, stash;
  Carving carving;

  WorkspaceLayout(const ChannelBackwardProblem& b, size_t scratch_bytes) {
    const RuleProblem& p = b.backward.forward;
    planes = operand_dtype(p) == DType::kFloat32 ? 2 : 1;
    terms_bytes = wants_parameters(b.gradients) ? parameter_terms_bytes(p) * p.key_dim : 0;
    carving.take(scratch_bytes);
    saved = carving.take(p.saved == nullptr ? saved_bytes(p) : 0);
    d_o = carving.take(operand_bytes(p, b.backward.d_o, p.value_heads, p.value_dim, planes));
    d_states = carving.take(segment_bytes(p, p.key_dim));
    d_residuals = carving.take(segment_bytes(p, kSegment));
    norms = carving.take(sizeof(SegmentNorms) * segment_capacity(p) * p.value_heads);
    parameter_terms = carving.take(terms_bytes);
    stash = carving.take(channel_stash_bytes(p));
  }
};

}  // namespace

ChannelBackwardSteps steps_for(const ChannelBackwardProblem& problem, int device) {
  ChannelBackwardSteps steps{run, start_reverse_scan, start_segment_gradients,
                             channel_scan_bytes(problem)};
  if (suits_sweep(problem) && can_sweep(device)) steps.gradients = start_sweep;
  return steps;
}

size_t workspace_bytes(const ChannelBackwardProblem& problem) {
  return workspace_bytes(problem, steps_for(problem, current_device()).scratch_bytes);
}

void run(const ChannelBackwardProblem& problem, const Launch& launch) {
  run(problem, steps_for(problem, launch.device), launch);
}

size_t workspace_bytes(const ChannelBackwardProblem& problem, size_t scratch_bytes) {
  return WorkspaceLayout(problem, scratch_bytes).carving.bytes();
}

void run(const ChannelBackwardProblem& problem, const ChannelBackwardSteps& steps,
         const Launch& launch) {
  const BackwardProblem& b = problem.backward;
  const WorkspaceLayout layout(problem, steps.scratch_bytes);
  char* const base = static_cast<char*>(launch.workspace);
  RuleProblem p = b.forward;
  const bool has_tokens = p.sequences > 0 && p.tokens > 0;
  if (p.saved == nullptr) {
    p.saved = base + layout.saved;
    if (has_tokens) steps.forward({p, problem.gates}, launch);
  }

  ParameterTerms* terms = nullptr;
  if (layout.terms_bytes > 0) {
    terms = reinterpret_cast<ParameterTerms*>(base + layout.parameter_terms);
    check(cudaMemsetAsync(terms, 0, layout.terms_bytes, static_cast<cudaStream_t>(launch.stream)),
          "clearing the workspace");
  }

  const ChannelBackwardParams params{
      .problem = b,
      .split = layout.planes == 2,
      .inputs = ScanInputs(p, problem.gates, b.d_o),
      .d_o = has_tokens ? make_operand(p, b.d_o, p.value_heads, p.value_dim, layout.planes,
                                       base + layout.d_o, launch)
                        : Operand{},
      .d_v = {b.d_v, is_vectorizable(b.d_v, operand_dtype(p), p.value_dim)},
      .d_gates = problem.gradients.d_raw,
      .saved = saved_matrices(p),
      .d_states = segment_matrices(p, base + layout.d_states, p.key_dim),
      .d_residuals = segment_matrices(p, base + layout.d_residuals, kSegment),
      .norms = reinterpret_cast<SegmentNorms*>(base + layout.norms),

      .parameter_terms = terms,
      .stash = reinterpret_cast<float*>(base + layout.stash)};
  if (p.sequences > 0) steps.reverse(params, launch);
  if (has_tokens) steps.gradients(params, launch);
  start_backward_epilogue(b, nullptr, launch);
  start_channel_epilogue(problem, terms, launch);
}

}  // namespace gdn::cuda::portable
