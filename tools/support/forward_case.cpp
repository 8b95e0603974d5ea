#include "support/forward_case.hpp"

#include <utility>

namespace gdn::support {
namespace {

Array transposed_states(const Array& states) {
  if (!states.present()) return {};
  const int64_t rows = states.shape[2], columns = states.shape[3];
  Array result({states.shape[0], states.shape[1], columns, rows});
  for (int64_t first = 0; first < states.size(); first += rows * columns) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        result.values[first + j * rows + i] = states.values[first + i * columns + j];
      }
    }
  }
  return result;
}

std::string describe(const char* name, Format format, gdn_dtype usual) {
  const std::string dtype = format.dtype == usual ? "" : text(':', name_of(format.dtype));
  const std::string layout =
      format.layout == Layout::kDense ? "" : text(':', name_of(format.layout));
  return dtype.empty() && layout.empty() ? "" : text(' ', name, dtype, layout);
}

}  // namespace

ForwardSizes packed(const std::vector<int64_t>& lengths, ForwardSizes sizes) {
  sizes.offsets.assign(1, 0);
  for (const int64_t length : lengths) sizes.offsets.push_back(sizes.offsets.back() + length);
  sizes.tokens = sizes.offsets.back();
  return sizes;
}

ForwardCase::ForwardCase(gdn_dtype dtype, const ForwardSizes& sizes, uint64_t seed) {
  const auto& [b, t, h, hv, key_dim, value_dim, offsets] = sizes;
  Random random(seed);
  q = unit_rows(random.gaussian({b, t, h, key_dim}));
  k = unit_rows(random.gaussian(q.shape));
  v = random.gaussian({b, t, hv, value_dim});
  g = random.uniform({b, t, hv}, -0.1, -0.001);
  beta = sigmoid(random.gaussian(g.shape));
  const int64_t sequences = offsets.empty() ? b : std::ssize(offsets) - 1;
  initial_state = random.gaussian({sequences, hv, key_dim, value_dim}, 0.1);
  if (!offsets.empty()) {
    cu_seqlens.shape.assign(1, sequences + 1);
    cu_seqlens.values.assign(offsets.begin(), offsets.end());
  }
  formats.q.dtype = formats.k.dtype = formats.v.dtype = dtype;
}

double ForwardCase::tolerance() const {
  const bool float32 = formats.q.dtype == GDN_FLOAT32 && formats.k.dtype == GDN_FLOAT32 &&
                       formats.v.dtype == GDN_FLOAT32;
  return float32 ? kFloat32Tolerance : kHalfTolerance;
}

std::string ForwardCase::summary() const {
  const gdn_dtype dtype = formats.q.dtype;
  std::string words = text(name_of(dtype), " B", q.shape[0], " T", q.shape[1], " H", q.shape[2],
                           '/', v.shape[2], " K", q.shape[3], " V", v.shape[3]);
  if (cu_seqlens.present()) words += text(" N", cu_seqlens.size() - 1);
  words += describe("q", formats.q, dtype) + describe("k", formats.k, dtype) +
           describe("v", formats.v, dtype) + describe("g", formats.g, GDN_FLOAT32) +
           describe("beta", formats.beta, GDN_FLOAT32) +
           describe("S0", formats.initial_state, GDN_FLOAT32) +
           describe("cu", formats.cu_seqlens, GDN_INT32) +
           describe("o", {dtype, formats.o}, dtype) +
           describe("S", {dtype, formats.final_state}, dtype);
  const std::pair<bool, const char*> options[] = {
      {!g.present(), " no-g"},         {!initial_state.present(), " no-S0"},
      {a_log.present(), " raw-g"},     {use_qk_l2norm, " l2"},
      {use_beta_sigmoid, " sigmoid"},  {allow_neg_eigval, " neg"},
      {state_v_first, " v-first"},     {tiled_heads, " tiled"},
      {batch_invariant, " invariant"}, {!output_final_state, " no-S"}};
  for (const auto& [is_on, word] : options) words += is_on ? word : "";
  return words;
}

ForwardCall::ForwardCall(ForwardCase given, Target where) : Call(where), inputs(std::move(given)) {
  const auto& formats = inputs.formats;
  const auto rounded_input = [this](const char* name, Array& array, Format format) {
    round_to(format.dtype, array);
    return input(name, array, format);
  };
  bind(args, gdn_chunk_gated_delta_rule, gdn_chunk_gated_delta_rule_plan);
  args.q = rounded_input("q", inputs.q, formats.q);
  args.k = rounded_input("k", inputs.k, formats.k);
  args.v = rounded_input("v", inputs.v, formats.v);
  args.g = rounded_input("g", inputs.g, formats.g);
  args.beta = rounded_input("beta", inputs.beta, formats.beta);
  args.cu_seqlens = input("cu_seqlens", inputs.cu_seqlens, formats.cu_seqlens);
  args.A_log = rounded_input("A_log", inputs.a_log, formats.gate_parameters);
  args.dt_bias = rounded_input("dt_bias", inputs.dt_bias, formats.gate_parameters);
  args.o = output("o", inputs.v.shape, {formats.q.dtype, formats.o});

  Shape state_shape{std::ssize(sequences_of(inputs)), inputs.v.shape[2], inputs.q.shape[3],
                    inputs.v.shape[3]};
  round_to(formats.initial_state.dtype, inputs.initial_state);
  if (inputs.state_v_first) std::swap(state_shape[2], state_shape[3]);
  args.initial_state =
      input("initial_state",
            inputs.state_v_first ? transposed_states(inputs.initial_state) : inputs.initial_state,
            formats.initial_state);
  if (inputs.output_final_state) {
    args.final_state = output("final_state", state_shape, {GDN_FLOAT32, formats.final_state});
  }

  args.scale = inputs.scale ? &*inputs.scale : nullptr;
  args.use_qk_l2norm = inputs.use_qk_l2norm;
  args.use_beta_sigmoid = inputs.use_beta_sigmoid;
  args.allow_neg_eigval = inputs.allow_neg_eigval;
  args.state_v_first = inputs.state_v_first;
  args.tiled_heads = inputs.tiled_heads;
  args.batch_invariant = inputs.batch_invariant;
}

reference::ForwardOutputs ForwardCall::outputs() const {
  Array state = inputs.output_final_state ? (*this)["final_state"].read() : Array();
  return {(*this)["o"].read(), inputs.state_v_first ? transposed_states(state) : std::move(state)};
}

Verdict ForwardCall::verify(const reference::ForwardOutputs& expected, double tolerance) const {
  const reference::ForwardOutputs got = outputs();
  Verdict verdict = compare_tokens("o", got.o, expected.o, sequences_of(inputs), tolerance);
  if (got.final_state.present()) {
    verdict += compare_states("S", got.final_state, expected.final_state, tolerance);
  }
  return verdict += {0, stray_write()};
}

}  // namespace gdn::support
