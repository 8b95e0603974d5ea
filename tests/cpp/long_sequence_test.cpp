// Long sequences with few heads, which a GPU back end cuts among its blocks. It may drop only the
// history that has provably decayed, so these cases keep history alive in ways that gates hide.
#include "arrays.hpp"
#include "cases.hpp"
#include "conformance.hpp"

namespace gdn::support {
namespace {

class LongSequences : public Conformance {};
GDN_TEST_ON_EVERY_BACKEND(LongSequences);

TEST_P(LongSequences, EveryRateOfDecay) {
  for (const double factor : {20.0, 4.0, 1.0, 0.2, 0.02, 0.0}) {
    ForwardCase c = two_heads(4100);
    multiply(c.g, factor);
    check(c, text("g*", factor));
  }
}

TEST_P(LongSequences, HeadsThatNeverDecayBesideHeadsThatDo) {
  check(with_mixed_decays(ForwardCase(GDN_BFLOAT16, {1, 4096, 2, 8})));
  for (const gdn_dtype dtype : dtypes()) check(with_mixed_decays(two_heads(8192, dtype)));
}

TEST_P(LongSequences, GatesThatChangePaceMidway) {
  ForwardCase c = two_heads(6000);
  for (int t = 0; t < 6000; ++t) {
    c.g(0, t, 0) *= t < 3000 ? 0.002 : 20;
    c.g(0, t, 1) *= t / 700 % 2 == 0 ? 20 : 0;
  }
  check(c);
  flatten_keys(c);
  check(c, "low rank");
}

TEST_P(LongSequences, RareResetsAndNoOtherDecay) {
  ForwardCase c = two_heads(4096);
  flatten_keys(c);
  fill(c.g, 0);
  for (const int t : {1023, 1024, 2500}) c.g(0, t, t % 2) = -1e8;
  check(c);
}

TEST_P(LongSequences, LowRankKeysKeepTheInitialStateForever) {
  for (const gdn_dtype dtype : dtypes()) {
    ForwardCase c = two_heads(4096, dtype);
    flatten_keys(c);
    multiply(c.initial_state, 10);
    c.g = {};
    c.state_v_first = dtype == GDN_FLOAT16;
    check(c);
  }
}

TEST_P(LongSequences, GrowthFromLongKeysCancelsTheDecay) {
  for (const gdn_dtype dtype : main_dtypes()) {
    check(growth_case(dtype, 4096), "", /*half_tolerance=*/0.04);
  }
}

TEST_P(LongSequences, BetaZeroOnlyDecaysTheState) {
  ForwardCase c = two_heads(4096);
  fill(c.beta, 0);
  multiply(c.g, 0.02);
  check(c);
}

TEST_P(LongSequences, HugeInitialStateOutlastsModerateDecay) {
  for (const gdn_dtype dtype : dtypes()) {
    ForwardCase c = two_heads(2048, dtype);
    flatten_keys(c);
    multiply(c.initial_state, 1e6);
    check(c);
    multiply(c.g, 0.1);
    check(c, "slow");
  }
}

TEST_P(LongSequences, RaggedMixes) {
  const std::vector<int64_t> mixes[] = {
      {3000, 1, 0, 130, 1100, 64}, {5, 2049}, {700, 700, 700, 701}};
  for (const auto& lengths : mixes) {
    ForwardSizes sizes = packed(lengths);
    sizes.tokens += 100;
    ForwardCase c = with_mixed_decays(ForwardCase(GDN_BFLOAT16, sizes));
    c.state_v_first = lengths.size() == 2;
    check(c);
  }
}

// On Hopper the first is relayed, the next three run whole, and the last two token by token.
TEST_P(LongSequences, OnePromptAmongShorterRowsOfManyHeads) {
  ForwardSizes sizes = packed({1100, 130, 20, 70, 1, 3});
  sizes.key_heads = 8;
  sizes.value_heads = 32;
  sizes.tokens += 10;
  check(ForwardCase(GDN_BFLOAT16, sizes));
}

TEST_P(LongSequences, BatchRowsWithoutStates) {
  ForwardCase c = with_mixed_decays(ForwardCase(GDN_BFLOAT16, {3, 1500, 1, 2}));
  c.initial_state = {};
  c.output_final_state = false;
  check(c);
}

TEST_P(LongSequences, GroupedAndTiledHeads) {
  for (const int group : {1, 2, 3, 4, 8}) {
    for (const bool tiled : {false, true}) {
      ForwardCase c = with_mixed_decays(ForwardCase(GDN_BFLOAT16, {1, 1100, 2, 2L * group}));
      c.tiled_heads = tiled;
      check(c);
    }
  }
}

TEST_P(LongSequences, HeadSizesInBothStateLayouts) {
  for (const auto& [key_dim, value_dim] : {std::pair{64, 64}, {96, 192}, {128, 128}, {40, 264}}) {
    for (const bool v_first : {false, true}) {
      ForwardCase c =
          with_mixed_decays(ForwardCase(GDN_BFLOAT16, {1, 2100, 1, 2, key_dim, value_dim}));
      c.state_v_first = v_first;
      check(c);
    }
  }
}

TEST_P(LongSequences, EveryFusedOption) {
  for (const gdn_dtype dtype : dtypes()) {
    check(with_every_fused_option(ForwardCase(dtype, {1, 3000, 1, 4})));
  }
}

TEST_P(LongSequences, LargeCountOfRepeatsGivesTheSameBits) {
  ForwardCall call(with_mixed_decays(two_heads(2048)), target());
  call.run();
  const ForwardOutputs first = call.outputs();
  for (int repeat = 1; repeat < 200; ++repeat) {
    call["o"].restore();
    call["final_state"].restore();
    call.run();
    expect(same_bits(call.outputs(), first), text("repeat ", repeat));
  }
}

}  // namespace
}  // namespace gdn::support
