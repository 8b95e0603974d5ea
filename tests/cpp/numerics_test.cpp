// Gates, keys and states on which a careless chunked algorithm loses its accuracy.
#include <cmath>
#include <limits>

#include "arrays.hpp"
#include "cases.hpp"
#include "conformance.hpp"

namespace gdn::support {
namespace {

class Numerics : public Conformance {};
GDN_TEST_ON_EVERY_BACKEND(Numerics);

double tolerance_of(gdn_dtype dtype, double half_tolerance) {
  return dtype == GDN_FLOAT32 ? kFloat32Tolerance : half_tolerance;
}

TEST_P(Numerics, StrongDecay) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const double gate : {-2.0, -20.0, -27.6, -100.0}) {
      ForwardCase c(dtype,
                    packed({200, 1, 15, 33, 63, 65, 127}, {.key_heads = 1, .value_heads = 2}));
      fill(c.g, gate);
      check(c, text("g=", gate));
    }
  }
}

TEST_P(Numerics, NoDecay) {
  for (const gdn_dtype dtype : dtypes()) {
    ForwardCase c(dtype, {1, 2048, 1, 2});
    Random random(2);
    for (double& gate : c.g.values) gate = random.coin() ? 0 : gate;
    check(c, "half of g zero");
    fill(c.g, 0);
    check(c, "g=0");
    c.g = {};
    check(c);
  }
}

TEST_P(Numerics, ResetLeavesLaterTokensAsInAFreshRun) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const double reset : {-1e4, -1e8, -std::numeric_limits<double>::infinity()}) {
      ForwardCase c(dtype, {1, 200, 1, 2});
      fill(c.g, -0.01);
      const ForwardCall fresh(slice_tokens(c, {70, 200}), target());
      fill_tokens(c.g, {70, 71}, reset);
      const std::string label = text("g[70]=", reset);
      const Array tail = slice(check(c, label).value().o, 1, {70, 200});
      const Array expected = reference::forward(fresh.inputs).o;
      expect(compare_tokens("tail", tail, expected, {{0, 130}}, c.tolerance()), label);
    }
  }
}

TEST_P(Numerics, ManyResetsInOneChunk) {
  for (const gdn_dtype dtype : main_dtypes()) {
    ForwardCase c(dtype, {1, 128, 1, 2});
    fill_tokens(c.g, {0, 40}, -1e8);
    fill_tokens(c.g, {63, 65}, -1e8);
    check(c);
  }
}

TEST_P(Numerics, StateDecaysToTheLastRealToken) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const int tokens : {64, 128, 130}) {
      const ForwardCase c = decay_only_case(dtype, tokens, -0.05);
      Array expected = c.initial_state;
      multiply(expected, std::exp(-0.05 * tokens));
      expect(compare_states("S", check(c).value().final_state, expected, 1e-5), c.summary());
    }
  }
}

TEST_P(Numerics, StateIsCarriedInFloat32) {
  for (const gdn_dtype dtype : dtypes()) {
    ForwardCase c = decay_only_case(dtype, 4096, -1e-3);
    fill(c.initial_state, 1);
    const Array expected(c.initial_state.shape, 0.016639);
    expect(compare_states("S", run(c).final_state, expected, kFloat32Tolerance), c.summary());
  }
}

TEST_P(Numerics, StateBeyondTheRangeOfFloat16) {
  ForwardCase c(GDN_FLOAT16);
  multiply(c.initial_state, 1e6);
  check(c);
}

TEST_P(Numerics, RepeatedKeyReturnsItsValue) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const int tokens : {256, 16384}) {
      const ForwardCase c = one_key_case(dtype, tokens, 1);
      const double tolerance = tolerance_of(dtype, kParallelKeysTolerance);
      expect(compare_tokens("o", run(c).o, c.v, {{0, tokens}}, tolerance), c.summary());
    }
  }
}

TEST_P(Numerics, RepeatedKeyWithBetaTwoReflects) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const int tokens : {48, 96}) {
      const ForwardCase c = one_key_case(dtype, tokens, 2);
      Array expected = c.v;  // o_t = 2 v_t - o_(t-1)
      multiply(expected, 2);
      for (int64_t at = 128; at < expected.size(); ++at) {
        expected.values[at] -= expected.values[at - 128];
      }
      const double tolerance = tolerance_of(dtype, kReflectionTolerance);
      expect(compare_tokens("o", run(c).o, expected, {{0, tokens}}, tolerance), c.summary());
    }
  }
}

TEST_P(Numerics, NearlyParallelKeys) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const double spread : {0.01, 0.1, 0.3}) {
      check(with_parallel_keys(ForwardCase(dtype), spread), text("spread=", spread),
            kParallelKeysTolerance);
    }
  }
}

}  // namespace
}  // namespace gdn::support
