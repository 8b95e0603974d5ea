// Inputs on which a careless backward pass loses its accuracy, and long sequences, which a GPU back
// end cuts among its blocks.
#include <limits>

#include "arrays.hpp"
#include "cases.hpp"
#include "conformance.hpp"

namespace gdn::support {
namespace {

class BackwardNumerics : public Conformance {};
GDN_TEST_ON_EVERY_BACKEND(BackwardNumerics);

BackwardCase with_tolerance(const ForwardCase& forward, double of_outputs) {
  BackwardCase c(forward);
  c.half_tolerance = c.half_gate_tolerance = kGradientFactor * of_outputs;
  return c;
}

// Where the initial state lasts, every gate's gradient holds its product with the final state's
// gradient. That is one number, and this keeps it from cancelling.
BackwardCase with_aligned_states(BackwardCase c) {
  add(c.d_final_state, c.initial_state, 0.1);
  return c;
}

// The gates' gradients shrink with the decay, so no term without it may be added and taken away.
TEST_P(BackwardNumerics, StrongDecay) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const double gate : {-2.0, -20.0, -27.6, -100.0}) {
      BackwardCase c(dtype, packed({200, 1, 15, 33, 63, 65, 127}, {1, 0, 1, 1}));
      fill(c.g, gate);
      check(c, text("g=", gate));
    }
  }
}

TEST_P(BackwardNumerics, NoDecay) {
  for (const gdn_dtype dtype : dtypes()) {
    BackwardCase c(two_heads(2048, dtype));
    Random random(2);
    for (int t = 0; t < 2048; ++t) {
      c.g(0, t, 0) = 0;
      if (random.coin()) c.g(0, t, 1) = 0;
    }
    check(c, "g=0 in head 0 and half of head 1");
  }
}

TEST_P(BackwardNumerics, Resets) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const double reset : {-1e4, -1e8, -std::numeric_limits<double>::infinity()}) {
      BackwardCase c(two_heads(200, dtype));
      fill(c.g, -0.01);
      fill_tokens(c.g, {70, 71}, reset);
      for (const int t : {10, 11, 12, 63, 64, 127, 199}) c.g(0, t, 1) = reset;
      check(c, text("reset=", reset));
    }
  }
}

TEST_P(BackwardNumerics, BetaZero) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const int tokens : {64, 128, 130}) {
      BackwardCase c = with_aligned_states(BackwardCase(decay_only_case(dtype, tokens, -0.05)));
      check(c);
      c.d_o = {};
      const Array got = check(c).value().initial_state;
      multiply(c.d_final_state, std::exp(-0.05 * tokens));
      expect(compare_states("d_S0", got, c.d_final_state, 1e-5), c.summary());
    }
    BackwardCase c(two_heads(130, dtype));
    for (int64_t at = 0; at < c.beta.size(); at += 3) c.beta.values[at] = 0;
    check(c, "a third of beta zero");
  }
}

TEST_P(BackwardNumerics, StateGradientIsCarriedInFloat32) {
  for (const gdn_dtype dtype : main_dtypes()) {
    BackwardCase c(decay_only_case(dtype, 4096, -1e-3));
    c.d_o = {};
    fill(c.d_final_state, 1);
    const Array expected(c.initial_state.shape, 0.016639);
    expect(compare_states("d_S0", run(c).initial_state, expected, kFloat32Tolerance), c.summary());
  }
}

TEST_P(BackwardNumerics, HugeEarlyOutputGradientLeavesLaterGatesUnharmed) {
  for (const gdn_dtype dtype : main_dtypes()) {
    BackwardCase c(two_heads(200, dtype));
    for (int64_t at = 0; at < c.d_o.offset(0, 32); ++at) c.d_o.values[at] *= 1e8;
    const Array got = check(c).value().g;
    const Array expected = BackwardCall(c, target()).expected().g;
    for (const Rows rows : {Rows{32, 64}, Rows{64, 200}}) {
      expect(compare_tokens("d_g", slice(got, 1, rows), slice(expected, 1, rows),
                            {{0, rows.end - rows.begin}}, kGradientFactor * c.tolerance()),
             text("tokens from ", rows.begin, ' ', c.summary()));
    }
  }
}

// Training scales the loss up for float16, and a mean over many tokens scales it down.
TEST_P(BackwardNumerics, ScaledLoss) {
  for (const gdn_dtype dtype : dtypes()) {
    const double reach = dtype == GDN_FLOAT16 ? 2e3 : 1e12;
    for (const double factor : {1 / reach, reach}) {
      BackwardCase c(two_heads(150, dtype));
      multiply(c.d_o, factor);
      multiply(c.d_final_state, factor);
      check(c, text("loss*", factor));
    }
  }
}

TEST_P(BackwardNumerics, StateBeyondTheRangeOfFloat16) {
  BackwardCase c(two_heads(200, GDN_FLOAT16));
  multiply(c.initial_state, 1e6);
  // So that the gradients of q and k fit their dtype.
  multiply(c.d_o, 0.01);
  multiply(c.d_final_state, 0.01);
  check(c);
}

// Without an initial state, the gates' gradients would be exactly zero by cancellation.
BackwardCase one_key_backward(gdn_dtype dtype, int tokens, double beta, double tolerance) {
  ForwardCase forward = one_key_case(dtype, tokens, beta);
  forward.initial_state = Random(2).gaussian(forward.state_shape(), 0.3);
  return with_aligned_states(with_tolerance(forward, tolerance));
}

TEST_P(BackwardNumerics, RepeatedKey) {
  for (const gdn_dtype dtype : dtypes()) {
    check(one_key_backward(dtype, 256, 1, kParallelKeysTolerance));
    for (const int tokens : {48, 96}) {
      check(one_key_backward(dtype, tokens, 2, kReflectionTolerance), "beta=2");
    }
  }
}

TEST_P(BackwardNumerics, NearlyParallelKeys) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const double spread : {0.01, 0.1, 0.3}) {
      check(
          with_tolerance(with_parallel_keys(two_heads(200, dtype), spread), kParallelKeysTolerance),
          text("spread=", spread));
    }
  }
}

class LongBackward : public Conformance {};
GDN_TEST_ON_EVERY_BACKEND(LongBackward);

TEST_P(LongBackward, HeadsThatNeverDecayBesideHeadsThatDo) {
  for (const gdn_dtype dtype : dtypes()) {
    check(BackwardCase(with_mixed_decays(ForwardCase(dtype, {1, 2100, 1, 4}))));
  }
}

TEST_P(LongBackward, RepeatedKey) {
  check(one_key_backward(GDN_BFLOAT16, 16384, 1, kParallelKeysTolerance));
}

TEST_P(LongBackward, GatesThatChangePaceMidway) {
  BackwardCase c(two_heads(4000));
  for (int t = 0; t < 4000; ++t) {
    c.g(0, t, 0) *= t < 2000 ? 0.002 : 20;
    c.g(0, t, 1) *= t / 700 % 2 == 0 ? 20 : 0;
  }
  check(c);
}

TEST_P(LongBackward, RareResetsAndNoOtherDecay) {
  BackwardCase c(two_heads(3000));
  fill(c.g, 0);
  for (const int t : {1023, 1024, 2500}) c.g(0, t, t % 2) = -1e8;
  check(c);
}

TEST_P(LongBackward, LowRankKeysKeepTheFinalStateGradientForever) {
  for (const gdn_dtype dtype : dtypes()) {
    BackwardCase c(two_heads(2048, dtype));
    flatten_keys(c);
    multiply(c.d_final_state, 10);
    c.g = {};
    c.state_v_first = dtype == GDN_FLOAT16;
    check(c);
  }
}

TEST_P(LongBackward, GrowthFromLongKeysCancelsTheDecay) {
  for (const gdn_dtype dtype : main_dtypes()) check(with_tolerance(growth_case(dtype, 2048), 0.04));
}

// It is huge only in the rows that no key touches. In the others the keys would erase it within a
// chunk, leaving gradients far smaller than the rounding of the operands that they come from.
TEST_P(LongBackward, HugeFinalStateGradientOutlastsModerateDecay) {
  BackwardCase c(two_heads(2048));
  flatten_keys(c);
  for (int64_t at = 0; at < c.d_final_state.size(); ++at) {
    if (at / 128 % 128 >= kFlatKeyAxes) c.d_final_state.values[at] *= 1e6;
  }
  multiply(c.g, 0.1);
  check(c);
}

TEST_P(LongBackward, BetaZeroOnlyDecaysTheState) {
  BackwardCase c(decay_only_case(GDN_BFLOAT16, 2048, -1e-3));
  multiply(c.d_final_state, 10);
  check(with_aligned_states(c));
}

TEST_P(LongBackward, RaggedMixes) {
  const std::vector<int64_t> mixes[] = {
      {2000, 1, 0, 130, 1100, 64}, {5, 2049}, {700, 700, 700, 701}};
  for (const auto& lengths : mixes) {
    ForwardSizes sizes = packed(lengths, {1, 0, 2, 4, 64, 64});
    sizes.tokens += 100;
    BackwardCase c(with_mixed_decays(ForwardCase(GDN_BFLOAT16, sizes)));
    c.state_v_first = c.tiled_heads = lengths.size() == 2;
    check(c);
  }
}

TEST_P(LongBackward, BatchRowsWithoutStates) {
  BackwardCase c(with_mixed_decays(ForwardCase(GDN_BFLOAT16, {3, 1100, 1, 2})));
  c.initial_state = c.d_final_state = {};
  check(c);
}

TEST_P(LongBackward, HeadSizesInBothStateLayouts) {
  for (const auto& [key_dim, value_dim] : {std::pair{96, 192}, {40, 264}}) {
    for (const bool v_first : {false, true}) {
      BackwardCase c(
          with_mixed_decays(ForwardCase(GDN_BFLOAT16, {1, 1500, 1, 2, key_dim, value_dim})));
      c.state_v_first = v_first;
      check(c);
    }
  }
}

TEST_P(LongBackward, EveryFusedOption) {
  for (const gdn_dtype dtype : dtypes()) {
    check(BackwardCase(with_every_fused_option(ForwardCase(dtype, {1, 1500, 1, 4}))));
  }
}

}  // namespace
}  // namespace gdn::support
