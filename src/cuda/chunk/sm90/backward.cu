// The host side of the Hopper backward pass: the reverse pass, then the gradient kernel.

#include <algorithm>

#include "cuda/backends.hpp"
#include "cuda/chunk/sm90/gradients/pipeline.cuh"
#include "cuda/chunk/sm90/reverse_problem.hpp"
#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/workspace.hpp"

namespace gdn::cuda::hopper {
namespace {

// The forward pass again, for a caller who saved nothing. d_v is free until the reverse pass.
RuleProblem repeated_problem(const BackwardProblem& b, void* saved) {
  RuleProblem p = b.forward;
  p.o = b.d_v;
  p.saved = saved;
  return p;
}

// Offsets in the workspace. The recurrence's own part comes first.
struct Layout {
  explicit Layout(const BackwardProblem& b) {
    const RuleProblem& p = b.forward;
    const auto take = [&](size_t bytes) { return carving.take(bytes); };
    take(std::max(scan_bytes(p), scan_bytes(reverse_problem(b))));
    gradients = take(sizeof(GradientWorkspace));
    terms = take(parameter_terms_bytes(p));
    factors = take(2 * sizeof(TokenFactors) * segment_capacity(p) * p.value_heads);
    d_states = take(segment_bytes(p, p.key_dim));
    saved = take(p.saved == nullptr ? saved_bytes(p) : 0);
  }

  Carving carving;
  size_t gradients, terms, factors, d_states, saved;
};

GradientParams gradient_params(const BackwardProblem& b, const ScanParams& reverse,
                               const Saved& saved) {
  const RuleProblem& p = b.forward;
  const int segments = segment_capacity(p);
  GradientParams params{};
  params.problem = b;
  params.items = segments * p.key_heads;
  params.steps = ceil_div(p.value_dim, kUnitValues);

  params.factors = reverse.factors;
  params.aligned_keys =
      tokens_suit_tma(p.q, p, p.key_heads) && tokens_suit_tma(p.k, p, p.key_heads);
  params.aligned_d_o = b.d_o.present() && tokens_suit_tma(b.d_o, p, p.value_heads);
  // A tensor that TMA cannot follow borrows the map of an output, and loads only its zero fill.
  params.q = map_tokens(params.aligned_keys ? p.q : b.d_q, p, p.key_heads, p.key_dim);
  params.k = map_tokens(params.aligned_keys ? p.k : b.d_k, p, p.key_heads, p.key_dim);
  params.d_v = reverse.o;
  params.d_o = params.aligned_d_o ? map_tokens(b.d_o, p, p.value_heads, p.value_dim) : params.d_v;
  params.states = map_fragments(saved.states, segments, 2 * kTileFrags);
  params.residuals = map_fragments(saved.residuals, segments, kTileFrags);
  params.d_states = map_fragments(reverse.saved.states, segments, 2 * kTileFrags);
  return params;
}

}  // namespace

const char* declines(const BackwardProblem& b, int device) {
  const RuleProblem& p = b.forward;
  if (const char* reason = declines(p, device)) return reason;
  if (b.d_o.present() && b.d_o.dtype != p.q.dtype) return "it needs d_o to have the dtype of q";
  if (p.key_dim % 8 != 0) return "it needs K to be a multiple of 8";
  if (p.value_heads / p.key_heads * ceil_div(p.value_dim, kUnitValues) > kMaxItemSteps) {
    return "it needs (HV / H) ceil(V / 128) of at most 16";
  }
  const bool aligned =
      p.batch == 0 || p.tokens == 0 ||
      (tokens_suit_tma(b.d_q, p, p.key_heads) && tokens_suit_tma(b.d_k, p, p.key_heads));
  if (!aligned || declines(reverse_problem(b), device) != nullptr) {
    return "it needs the rows of d_q, d_k, d_v and d_initial_state contiguous and aligned to 16 "
           "bytes";
  }
  return nullptr;
}

size_t workspace_bytes(const BackwardProblem& b) { return Layout(b).carving.bytes(); }

void run(const BackwardProblem& b, const Launch& launch) {
  const RuleProblem& p = b.forward;
  const Layout layout(b);
  char* workspace = static_cast<char*>(launch.workspace);
  auto* gradients = reinterpret_cast<GradientWorkspace*>(workspace + layout.gradients);
  auto* terms = reinterpret_cast<ParameterTerms*>(workspace + layout.terms);
  const bool has_tokens = p.sequences > 0 && p.tokens > 0;

  const RuleProblem saving =
      repeated_problem(b, p.saved != nullptr ? p.saved : workspace + layout.saved);
  if (p.saved == nullptr && has_tokens) run(saving, launch);

  ScanParams reverse = scan_params(reverse_problem(b), launch, true);
  reverse.zero_values = !b.d_o.present();
  reverse.saved.states = segment_matrices(p, workspace + layout.d_states, p.key_dim);
  reverse.factors = reinterpret_cast<TokenFactors*>(workspace + layout.factors);
  reverse.next_item = &gradients->next_item;
  start_pass<BFloat16, Pass::kReverse>(reverse, launch);

  if (has_tokens) {
    GradientParams params = gradient_params(b, reverse, saved_matrices(saving));
    params.workspace = gradients;
    params.terms = terms;
    start_gradients(params, launch);
  }
  start_backward_epilogue(b, terms, launch);
}

}  // namespace gdn::cuda::hopper
