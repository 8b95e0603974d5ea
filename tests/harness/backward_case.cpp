#include "harness/backward_case.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace gdn::support {

BackwardCase::BackwardCase(ForwardCase forward, uint64_t seed) : ForwardCase(std::move(forward)) {
  Random random(seed);
  d_o = random.gaussian(v.shape);
  d_final_state = random.gaussian(state_shape(), 0.05);
  gradient_formats.d_o.dtype = formats.q.dtype;
  formats.o = formats.final_state = Layout::kDense;
}

std::string BackwardCase::summary() const {
  const auto& f = gradient_formats;
  const auto layout = [](const char* name, Layout own) {
    return describe(name, {GDN_FLOAT32, own}, GDN_FLOAT32);
  };
  return ForwardCase::summary() +
         (d_o.present() ? describe("d_o", f.d_o, formats.q.dtype) : " no-d_o") +
         (d_final_state.present() ? describe("d_S", f.d_final_state, GDN_FLOAT32) : " no-d_S") +
         layout("d_q", f.d_q) + layout("d_k", f.d_k) + layout("d_v", f.d_v) +
         layout("d_gates", f.d_gates) + layout("d_S0", f.d_initial_state);
}

BackwardCall::BackwardCall(BackwardCase given, Target where)
    : RuleCall(given, where),
      settings(std::move(static_cast<BackwardSettings&>(given))),
      forward(std::move(static_cast<ForwardCase&>(given)), where) {
  const ForwardCase& c = forward.inputs;
  const auto& f = settings.gradient_formats;
  bind(args, gdn_chunk_gated_delta_rule_backward, gdn_chunk_gated_delta_rule_backward_plan);
  forward.context.stream = context.stream;
  args.forward = &forward.args;
  args.d_o = rounded_input("d_o", settings.d_o, f.d_o);
  args.d_final_state = state_input("d_final_state", settings.d_final_state, f.d_final_state);
  args.d_q = gradient("d_q", c.q, {c.formats.q.dtype, f.d_q});
  args.d_k = gradient("d_k", c.k, {c.formats.k.dtype, f.d_k});
  args.d_v = gradient("d_v", c.v, {c.formats.v.dtype, f.d_v});
  args.d_beta = gradient("d_beta", c.beta, {c.formats.beta.dtype, f.d_gates});
  const Format of_parameters{c.formats.gate_parameters.dtype, f.d_gates};
  if (settings.wants_d_g) args.d_g = gradient("d_g", c.g, {c.formats.g.dtype, f.d_gates});
  if (settings.wants_d_a_log) args.d_A_log = gradient("d_A_log", c.a_log, of_parameters);
  if (settings.wants_d_dt_bias) args.d_dt_bias = gradient("d_dt_bias", c.dt_bias, of_parameters);
  if (c.initial_state.present() && settings.wants_d_initial_state) {
    args.d_initial_state = state_output("d_initial_state", c.state_shape(),
                                        {c.formats.initial_state.dtype, f.d_initial_state});
  }
  // A back end may take a backward pass, and leave its forward pass to another.
  gdn_plan plan{};
  plan.struct_size = sizeof plan;
  if (forward.try_plan(plan) == GDN_UNSUPPORTED) forward.context.backend = GDN_BACKEND_AUTO;
}

void BackwardCall::use_saved() {
  forward.provide_saved();
  forward.provide_workspace();
  provide_workspace();
  clear_outputs();
}

void BackwardCall::run_step() {
  if (forward.args.saved != nullptr) forward.run();
  run();
}

reference::Gradients BackwardCall::outputs() const {
  return {read_tensor("d_q"),     read_tensor("d_k"),       read_tensor("d_v"),
          read_tensor("d_g"),     read_tensor("d_beta"),    read_states("d_initial_state"),
          read_tensor("d_A_log"), read_tensor("d_dt_bias"), {}};
}

reference::Gradients BackwardCall::expected() const {
  return reference::backward(forward.inputs, settings.d_o, settings.d_final_state);
}

Verdict BackwardCall::verify(const reference::Gradients& expected) const {
  const reference::Gradients got = outputs();
  const std::vector<Rows> sequences = sequences_of(forward.inputs);
  const auto tolerance = [this](const char* name, double half) {
    const bool float32 = forward.inputs.tolerance() == kFloat32Tolerance;
    return Tolerance(float32 ? kGradientFactor * kFloat32Tolerance : half)
        .stored_as((*this)[name].view.dtype);
  };
  // Padding tokens' gradients are zero, and say nothing of how large the real ones are.
  double tokens = 0;
  for (const Rows& rows : sequences) tokens += static_cast<double>(rows.end - rows.begin);
  const Shape& shape = forward.inputs.v.shape;
  const double without_padding =
      std::sqrt(static_cast<double>(shape[0] * shape[1]) / std::max(tokens, 1.0));
  Verdict verdict;
  const auto judge_tokens = [&](const char* name, const Array& own, const Array& right,
                                double half) {
    if (!own.present()) return;
    Tolerance allowed = tolerance(name, half);
    allowed.floor_of_few_tokens = rms(right) * without_padding;
    verdict += compare_tokens(name, own, right, sequences, allowed);
  };
  const auto judge_sums = [&](const char* name, const Array& own, const Array& terms) {
    if (own.present())
      verdict += compare_sums(name, own, terms, tolerance(name, settings.half_gate_tolerance));
  };
  judge_tokens("d_q", got.q, expected.q, settings.half_tolerance);
  judge_tokens("d_k", got.k, expected.k, settings.half_tolerance);
  judge_tokens("d_v", got.v, expected.v, settings.half_tolerance);
  judge_tokens("d_beta", got.beta, expected.beta, settings.half_gate_tolerance);
  judge_tokens("d_g", got.g, expected.g, settings.half_gate_tolerance);
  judge_sums("d_A_log", got.a_log, expected.a_log_terms);
  judge_sums("d_dt_bias", got.dt_bias, expected.g);
  if (got.initial_state.present()) {
    verdict += compare_states("d_S0", got.initial_state, expected.initial_state,
                              tolerance("d_initial_state", settings.half_tolerance));
  }
  verdict += {0, stray_write()};
  return verdict += {0, forward.stray_write()};
}

}  // namespace gdn::support
