#include "cuda/chunk/sm80/backward.cuh"

#include <algorithm>

#include "cuda/backends.hpp"
#include "cuda/chunk/sm80/forward.hpp"
#include "cuda/runtime/workspace.hpp"

namespace gdn::cuda::portable {
namespace {

int planes_of(const RuleProblem& p) { return operand_dtype(p) == DType::kFloat32 ? 2 : 1; }

ScanSchedule reverse_schedule(const BackwardProblem& b, int device) {
  const ScanTraits traits{.reversed = true,
                          .writes_states = b.d_initial_state.present(),
                          .two_planes = planes_of(b.forward) == 2,
                          .is_bfloat16 = planes_of(b.forward) == 1};
  return {b.forward, traits, device, true};
}

// Where each part of the workspace starts.
struct WorkspaceLayout {
  size_t scans, saved, q, k, d_o, d_states, d_residuals, gates, gate_terms, parameter_terms, stash;
  Carving carving;

  explicit WorkspaceLayout(const BackwardProblem& b) {
    const RuleProblem& p = b.forward;
    const auto take = [&](size_t bytes) { return carving.take(bytes); };
    const int planes = planes_of(p);
    const size_t entries = static_cast<size_t>(segment_capacity(p)) * p.value_heads;
    scans = take(std::max(p.saved == nullptr ? workspace_bytes(p) : 0,
                          reverse_schedule(b, current_device()).workspace_bytes(p)));
    saved = take(p.saved == nullptr ? saved_bytes(p) : 0);
    q = take(operand_bytes(p, p.q, p.key_heads, p.key_dim, planes));
    k = take(operand_bytes(p, p.k, p.key_heads, p.key_dim, planes));
    d_o = take(operand_bytes(p, b.d_o, p.value_heads, p.value_dim, planes));
    d_states = take(segment_bytes(p, p.key_dim));
    d_residuals = take(segment_bytes(p, kSegment));
    gates = take(entries *
                 (planes == 2 ? sizeof(SegmentGates<Bf16x2>) : sizeof(SegmentGates<BFloat16>)));
    gate_terms = take(entries * sizeof(GateTerms));
    parameter_terms = take(parameter_terms_bytes(p));
    stash = take(stash_bytes(p));
  }
};

}  // namespace

std::string describe(const BackwardProblem& problem, int device) {
  return reverse_schedule(problem, device).description();
}

size_t workspace_bytes(const BackwardProblem& problem) {
  return WorkspaceLayout(problem).carving.bytes();
}

void run(const BackwardProblem& b, const Launch& launch) {
  const WorkspaceLayout layout(b);
  char* const base = static_cast<char*>(launch.workspace);
  const Launch of_scans{launch.device, launch.stream, base + layout.scans};
  RuleProblem p = b.forward;
  const bool has_tokens = p.sequences > 0 && p.tokens > 0;
  if (p.saved == nullptr) {
    p.saved = base + layout.saved;
    if (has_tokens) run(p, of_scans);
  }

  const auto operand = [&](const View<4>& view, int heads, int columns, size_t offset) {
    if (!has_tokens) return Operand{};
    return make_operand(p, view, heads, columns, planes_of(p), base + offset, launch);
  };
  const auto output = [&](const View<4>& view, int columns) {
    return Output{view, is_vectorizable(view, operand_dtype(p), columns)};
  };
  const BackwardParams params{
      .problem = b,
      .split = planes_of(p) == 2,
      .q = operand(p.q, p.key_heads, p.key_dim, layout.q),
      .k = operand(p.k, p.key_heads, p.key_dim, layout.k),
      .d_o = operand(b.d_o, p.value_heads, p.value_dim, layout.d_o),
      .d_q = output(b.d_q, p.key_dim),
      .d_k = output(b.d_k, p.key_dim),
      .d_v = {b.d_v, has_whole_pieces(b.d_v, operand_dtype(p), p.value_dim)},
      .saved = saved_matrices(p),
      .d_states = segment_matrices(p, base + layout.d_states, p.key_dim),
      .d_residuals = segment_matrices(p, base + layout.d_residuals, kSegment),
      .gates = base + layout.gates,
      .gate_terms = reinterpret_cast<GateTerms*>(base + layout.gate_terms),
      .parameter_terms = reinterpret_cast<ParameterTerms*>(base + layout.parameter_terms),
      .stash = base + layout.stash};
  if (p.sequences > 0) {
    reverse_schedule(b, launch.device)
        .start(p, of_scans, [&](const Division& division, int64_t blocks) {
          start_reverse_scan(params, division, blocks, launch);
        });
  }
  if (has_tokens) {
    start_segment_gradients(params, launch);
    start_gate_sums(params, launch);
  }
  start_backward_epilogue(b, params.parameter_terms, launch);
}

}  // namespace gdn::cuda::portable
