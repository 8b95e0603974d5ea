// The chunked operator, its backward pass and the recurrent operator with a gate for each key
// channel.
#include <cmath>
#include <limits>
#include <numeric>

#include "arrays.hpp"
#include "cases.hpp"
#include "conformance.hpp"
#include "random_case.hpp"

namespace gdn::support {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class ChannelGates : public Conformance {
 protected:
  static ForwardCase small(gdn_dtype dtype, int tokens, GateKind kind = GateKind::kSlow) {
    return with_channel_gates(ForwardCase(dtype, {1, tokens, 1, 2, 64, 32}), kind);
  }

  static gdn_dtype widest_dtype() { return dtypes().front(); }

  void check_both_passes(const ForwardCase& c, const std::string& label = "",
                         double half_tolerance = kHalfTolerance) {
    check(c, label, half_tolerance);
    BackwardCase backward(c);
    backward.half_tolerance = backward.half_gate_tolerance = kGradientFactor * half_tolerance;
    check(backward, label);
  }
};
GDN_TEST_ON_EVERY_BACKEND(ChannelGates);

// Sets each gate to gate(token, channel, its value), in a case with B = 1.
template <class Gate>
void set_gates(ForwardCase& c, Gate gate) {
  for (int64_t at = 0; at < c.g.size(); ++at) {
    c.g.values[at] = gate(at / c.g.offset(0, 1), at % c.g.shape[3], c.g.values[at]);
  }
}

// One channel of a [1, T, HV, K] array.
Array channel_of(const Array& gates, int64_t channel) {
  Array one({1, gates.shape[1], gates.shape[2]});
  for (int64_t at = 0; at < one.size(); ++at)
    one.values[at] = gates.values[at * gates.shape[3] + channel];
  return one;
}

TEST_P(ChannelGates, EveryKindOfGate) {
  int turn = 0;
  for (const GateKind kind : kGateKinds) {
    const gdn_dtype narrow = ++turn % 2 == 0 ? GDN_BFLOAT16 : GDN_FLOAT16;
    for (const gdn_dtype dtype : {widest_dtype(), narrow}) {
      check_both_passes(with_channel_gates(two_heads(200, dtype), kind));
    }
  }
}

TEST_P(ChannelGates, EveryFusedOption) {
  for (const gdn_dtype dtype : dtypes()) {
    const ForwardCase c = with_every_fused_option(ForwardCase(dtype, {2, 70, 2, 4, 64, 32}));
    check_both_passes(with_channel_gates(c, GateKind::kBounded));
  }
}

TEST_P(ChannelGates, HeadSizes) {
  for (const auto& [key_dim, value_dim] :
       {std::pair{8, 8}, {60, 60}, {100, 100}, {96, 192}, {256, 512}}) {
    const ForwardCase c(GDN_BFLOAT16, {1, 70, 1, 1, key_dim, value_dim});
    check_both_passes(with_channel_gates(c, GateKind::kSoftplus));
  }
}

TEST_P(ChannelGates, RandomCases) {
  for (int seed = 0; seed < 8; ++seed) {
    const std::string label = text("seed ", seed);
    check(with_random_channel_gates(random_backward_case(seed, dtypes()), seed), label);
    for (const Operator op : {Operator::kChunked, Operator::kRecurrent}) {
      ServingCase c = with_random_channel_gates(random_serving_case(op, seed, dtypes()), seed);
      c.gk = {};
      check(c, label);
    }
  }
}

TEST_P(ChannelGates, EqualChannelsAreTheScalarRule) {
  const ForwardCase scalar(widest_dtype(), {1, 100, 1, 2, 64, 32});
  ForwardCase c = with_channel_gates(scalar);
  for (int64_t at = 0; at < c.g.size(); ++at) c.g.values[at] = scalar.g.values[at / 64];
  expect(compare_tokens("o", run(c).o, run(scalar).o, {{0, 100}}, c.tolerance()), "");
}

TEST_P(ChannelGates, StrongDecayOnEveryChannel) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const double gate : {-2.0, -5.0, -20.0, -27.6, -100.0}) {
      ForwardCase c = with_channel_gates(
          ForwardCase(dtype, packed({1, 15, 33, 63, 65, 127}, {1, 0, 1, 1, 64, 32})));
      fill(c.g, gate);
      check_both_passes(c, text("g=", gate));
    }
  }
}

TEST_P(ChannelGates, OneChannelNeverDecays) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const double others : {0.0, -5.0, -kInfinity}) {
      ForwardCase c = small(dtype, 1100);
      set_gates(c, [=](int64_t, int64_t channel, double) { return channel == 7 ? 0 : others; });
      multiply(c.initial_state, 100);
      check_both_passes(c, text("others ", others));
    }
  }
}

TEST_P(ChannelGates, ResetsOfSingleChannels) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const double reset : {-1e4, -1e8, -kInfinity}) {
      ForwardCase c = small(dtype, 200);
      Random random(2);
      set_gates(c,
                [&](int64_t, int64_t, double g) { return random.between(0, 19) == 0 ? reset : g; });
      check_both_passes(c, text("reset ", reset));
    }
  }
}

TEST_P(ChannelGates, ResetOfEveryChannelLeavesLaterTokensAsInAFreshRun) {
  for (const gdn_dtype dtype : main_dtypes()) {
    ForwardCase c = small(dtype, 200);
    const ForwardCall fresh(slice_tokens(c, {70, 200}), target());
    fill_tokens(c.g, {70, 71}, -kInfinity);
    multiply(c.initial_state, 1e6);
    expect(compare_tokens("tail", slice(run(c).o, 1, {70, 200}), reference::forward(fresh.inputs).o,
                          {{0, 130}}, c.tolerance()),
           c.summary());
  }
}

// A chunk may be gentle in one half and steep in the other, and in other channels the other way.
TEST_P(ChannelGates, GatesThatChangePaceWithinAChunk) {
  for (const gdn_dtype dtype : main_dtypes()) {
    ForwardCase c = small(dtype, 200);
    set_gates(c, [](int64_t t, int64_t channel, double g) {
      return t / (channel % 23 + 1) % 2 == 0 ? g : 600 * g;
    });
    check_both_passes(c);
  }
}

TEST_P(ChannelGates, RawGatesFarIntoBothTails) {
  for (const GateKind kind : {GateKind::kSoftplus, GateKind::kBounded}) {
    ForwardCase c = small(widest_dtype(), 100, kind);
    c.g = Random(2).uniform(c.g.shape, -100, 100);
    c.g(0, 5, 0, 3) = kInfinity;
    c.g(0, 9, 1, 4) = -kInfinity;
    check_both_passes(c);
  }
}

TEST_P(ChannelGates, AnyLowerBound) {
  for (const float bound : {0.0F, -0.01F, -40.0F, -1e4F}) {
    ForwardCase c = small(widest_dtype(), 100, GateKind::kBounded);
    c.lower_bound = bound;
    check_both_passes(c, text("bound ", bound));
  }
}

// With beta = 0, row i of a state of ones becomes exp(T g_i).
TEST_P(ChannelGates, EachRowDecaysByItsOwnGateToTheLastRealToken) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const int tokens : {64, 130, 4096}) {
      ForwardCase c = small(dtype, tokens);
      const auto gate_of = [=](int64_t row) { return -static_cast<double>(row) / 16 / tokens; };
      set_gates(c, [&](int64_t, int64_t channel, double) { return gate_of(channel); });
      fill(c.beta, 0);
      fill(c.initial_state, 1);
      c.state_v_first = tokens == 130;
      const Array state = run(c).final_state;
      for (int row = 0; row < 64; ++row) {
        const double expected = std::exp(tokens * gate_of(row));
        ASSERT_NEAR(state(0, 1, row, 5), expected, kFloat32Tolerance * expected) << c.summary();
      }
    }
  }
}

TEST_P(ChannelGates, NearlyParallelKeys) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const double spread : {0.01, 0.3}) {
      ForwardCase c =
          with_channel_gates(with_parallel_keys(two_heads(200, dtype), spread), GateKind::kSlow);
      multiply(c.g, 0.02);
      check_both_passes(c, text("spread=", spread), kParallelKeysTolerance);
    }
  }
}

// Factors of exp(c) and exp(-c) would push these past the range of a float.
TEST_P(ChannelGates, TinyAndHugeQueriesAndGradientsAtTheBound) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const double factor : {1e-12, 1e12}) {
      ForwardCase c = small(dtype, 100);
      fill(c.g, -5);
      BackwardCase backward(c);
      multiply(backward.d_o, factor);
      multiply(backward.d_final_state, factor);
      check(backward, text("loss*", factor));
      multiply(c.q, std::sqrt(factor));
      check(c, text("q*", std::sqrt(factor)));
    }
  }
}

TEST_P(ChannelGates, HugeEarlyOutputGradientLeavesLaterGatesUnharmed) {
  for (const gdn_dtype dtype : main_dtypes()) {
    BackwardCase c(small(dtype, 200));
    for (int64_t at = 0; at < c.d_o.offset(0, 32); ++at) c.d_o.values[at] *= 1e8;
    const Array got = run(c).g, expected = BackwardCall(c, target()).expected().g;
    for (const Rows rows : {Rows{32, 64}, Rows{64, 200}}) {
      expect(compare_tokens("d_g", slice(got, 1, rows), slice(expected, 1, rows),
                            {{0, rows.end - rows.begin}}, kGradientFactor * c.tolerance()),
             text("tokens from ", rows.begin, ' ', c.summary()));
    }
  }
}

// Judged with its head, the small gradient of a fast channel would hide behind the slow ones'.
TEST_P(ChannelGates, AFastChannelsGradientIsRightByItself) {
  for (const gdn_dtype dtype : main_dtypes()) {
    BackwardCase c(small(dtype, 200));
    set_gates(c, [](int64_t, int64_t channel, double g) { return channel == 9 ? -5 : g; });
    expect(compare_tokens("d_g", channel_of(run(c).g, 9),
                          channel_of(BackwardCall(c, target()).expected().g, 9), {{0, 200}},
                          kGradientFactor * c.tolerance()),
           c.summary());
  }
}

TEST_P(ChannelGates, EmptySequencesAndPadding) {
  for (const ForwardSizes& sizes :
       {ForwardSizes{1, 384, 1, 2, 64, 32, {9, 9, 70, 70, 71, 199, 199}},
        ForwardSizes{2, 0, 1, 2, 64, 32}, ForwardSizes{0, 70, 1, 2, 64, 32},
        ForwardSizes{1, 70, 1, 2, 64, 32, {30}}}) {
    ForwardCase c = with_channel_gates(ForwardCase(GDN_BFLOAT16, sizes), GateKind::kBounded);
    if (sizes.tokens == 384) {
      poison(c, {0, 9});
      poison(c, {199, 384});
    }
    check_both_passes(c);
  }
}

TEST_P(ChannelGates, BitsIgnoreOtherSequencesAndTheirNan) {
  const ForwardCase plain(GDN_BFLOAT16, packed({37, 1, 300, 98}, {1, 0, 1, 2, 64, 32}));
  BackwardCase c(with_channel_gates(plain));
  c.batch_invariant = true;
  const Rows rows = sequences_of(c)[2];
  BackwardCase alone(slice_tokens(c, rows));
  alone.initial_state = slice(c.initial_state, 0, {2, 3});
  alone.d_final_state = slice(c.d_final_state, 0, {2, 3});
  alone.d_o = slice(c.d_o, 1, rows);
  poison(c, {0, rows.begin});
  poison(c, {rows.end, c.g.shape[1]});
  const auto o_of = [](const ForwardCase& forward) { return run(forward).o; };
  const Gradients among = run(c), expected = run(alone);
  expect(same_bits("o", slice(o_of(c), 1, rows), o_of(alone)), c.summary());
  expect(same_bits("d_k", slice(among.k, 1, rows), expected.k), c.summary());
  expect(same_bits("d_g", slice(among.g, 1, rows), expected.g), c.summary());
}

TEST_P(ChannelGates, RepeatsGiveTheSameBits) {
  const BackwardCase c(small(GDN_BFLOAT16, 300, GateKind::kSoftplus));
  const Gradients first = run(c);
  for (int repeat = 0; repeat < 3; ++repeat) expect(same_bits(run(c), first), c.summary());
}

class ChannelGatesOnGpu : public ChannelGates {
 protected:
  static void set_offsets(BackwardCall& call, const std::vector<double>& offsets) {
    call.forward.inputs.cu_seqlens.values = offsets;
    call.forward["cu_seqlens"].write(call.forward.inputs.cu_seqlens);
    call.forward.clear_outputs();
    call.clear_outputs();
  }
};
GDN_TEST_ON(ChannelGatesOnGpu, GDN_BACKEND_PORTABLE, GDN_BACKEND_HOPPER);

TEST_P(ChannelGatesOnGpu, GraphOfATrainingStepSurvivesGarbageOffsets) {
  const ForwardCase c(GDN_BFLOAT16, packed({100, 200, 300, 900}, {1, 0, 1, 2}));
  BackwardCall call(BackwardCase(with_channel_gates(c, GateKind::kBounded)), target());
  call.use_saved();
  const Stream::Work replay = call.stream.capture([&] { call.run_step(); });
  for (const auto& offsets : garbage_offsets(GDN_INT32)) {
    set_offsets(call, offsets);
    replay();
    expect({0, call.stray_write() + call.forward.stray_write()}, text("offsets ", offsets[0]));
    EXPECT_TRUE(std::isnan(call.outputs().g.values[0]));
  }
  set_offsets(call, {0, 1, 65, 65, 700});
  replay();
  expect(call.verify(), "good offsets");
}

TEST_P(ChannelGatesOnGpu, NumbersAtTheEndsOfTheirRange) {
  ForwardCase huge_state = small(GDN_FLOAT16, 100);
  multiply(huge_state.initial_state, 1e6);
  check(huge_state, "huge state");

  ForwardCase tiny_values = small(GDN_FLOAT16, 100);
  multiply(tiny_values.v, 1e-5);
  tiny_values.initial_state = {};
  tiny_values.scale = 1e4;  // so that float16 can hold o
  check(tiny_values, "tiny values");

  // Those tokens' d_beta set the size of a head's, and a single one may be small by cancellation.
  ForwardCase masked_keys = small(GDN_BFLOAT16, 100);
  for (const int token : {20, 21, 37, 50, 63, 64, 80, 90}) {
    for (int channel = 0; channel < 64; ++channel) masked_keys.k(0, token, 0, channel) *= 1e6;
    fill_tokens(masked_keys.beta, {token, token + 1}, 0);
  }
  check_both_passes(masked_keys, "long keys with beta = 0");
}

// Hopper splits a decay about a middle token, and about nearer ones as gates grow steeper or rows
// leave less of the range.
TEST_P(ChannelGatesOnGpu, EverySteepnessBesideEveryLengthOfQuery) {
  for (const double gate : {-1.0, -5.0, -9.0, -18.0, -35.0, -70.0}) {
    for (const double length : {1e-15, 1e-3, 1e3, 1e15}) {
      ForwardCase c = small(GDN_BFLOAT16, 70);
      set_gates(c, [=](int64_t, int64_t channel, double g) { return channel % 4 == 0 ? g : gate; });
      multiply(c.q, length);
      check(c, text("g=", gate, " q*", length));
    }
  }
}

TEST_P(ChannelGatesOnGpu, NarrowGatesAndSharedKeyHeads) {
  for (const bool tiled : {false, true}) {
    ForwardCase c = with_channel_gates(
        with_every_fused_option(ForwardCase(GDN_BFLOAT16, {2, 300, 2, 6, 72, 104})),
        tiled ? GateKind::kSoftplus : GateKind::kBounded);
    c.formats.g.dtype = c.formats.beta.dtype = GDN_BFLOAT16;
    c.tiled_heads = tiled;
    check_both_passes(c);
  }
}

// On Hopper these are relays of one, of two side by side and of several in turn, with whole chains
// after them, and last more whole chains than blocks. Without a workspace, all chains are whole.
TEST_P(ChannelGatesOnGpu, BitsIgnoreTheSchedule) {
  for (const ForwardSizes& sizes :
       {ForwardSizes{1, 1500, 1, 2, 128, 192}, ForwardSizes{2, 700, 1, 24, 16, 72},
        packed({40, 1900, 0, 700, 1, 1800, 650, 600, 300}, {1, 0, 1, 2, 32, 128}),
        packed(Shape(70, 37), {1, 0, 1, 5, 16, 16})}) {
    ForwardCase c = with_channel_gates(ForwardCase(GDN_BFLOAT16, sizes), GateKind::kBounded);
    c.batch_invariant = true;
    const ForwardOutputs planned = check(c).value();
    ForwardCall whole(c, target());
    ASSERT_EQ(whole.try_run(), GDN_OK);
    expect(same_bits("o", whole.outputs().o, planned.o), c.summary());
    expect(same_bits("S", whole.outputs().final_state, planned.final_state), c.summary());
    check(BackwardCase(c));
  }
}

TEST_P(ChannelGatesOnGpu, PoolsWithCheckpoints) {
  for (int turn = 0; turn < 6; ++turn) {
    const Shape lengths = {turn % 2 == 0 ? 257 : 1281, 63, 192, 0, 127};
    const ForwardCase plain(GDN_BFLOAT16, packed(lengths, {1, 0, 1, 2}));
    ServingCase c(Operator::kChunked, with_channel_gates(plain));
    c.use_pool(20, {0, turn == 1 ? -1.0 : 1.0, 2, 3, 4});
    c.slots.checkpoints = Array({5, 3});
    std::iota(c.slots.checkpoints.values.begin(), c.slots.checkpoints.values.end(), 5);
    c.slots.checkpoints(2, 1) = -1;
    c.slots.interval = 64L * (1 + turn % 3);
    c.formats.initial_state.dtype = kFloatTypes[turn / 2];
    c.state_v_first = turn % 3 == 0;
    check(c);
  }
}

// Each call wants the whole GPU, so a relay's blocks are not all resident.
TEST_P(ChannelGatesOnGpu, LargeRelaysFinishBesideEachOther) {
  const auto sequence = [](int tokens, int heads) {
    return with_channel_gates(ForwardCase(GDN_BFLOAT16, {1, tokens, 1, heads, 16, 128}));
  };
  ForwardCall call(sequence(1000, 20), target()), neighbour(sequence(8000, 3), target());
  for (int repeat = 0; repeat < 100; ++repeat) {
    call.run();
    neighbour.run();
  }
  expect(call.verify(), "first stream");
  expect(neighbour.verify(), "second stream");
}

TEST_P(ChannelGatesOnGpu, LargeHeadInFloat32) {
  ForwardCase c(GDN_FLOAT32, {1, 150, 1, 2, 200, 40});
  c.use_qk_l2norm = true;
  check_both_passes(with_channel_gates(c));
}

// The portable back end cuts these, and folds summaries of several strips of keys.
TEST_P(ChannelGatesOnGpu, LongSequences) {
  for (const auto& [dtype, sizes] :
       {std::pair<gdn_dtype, ForwardSizes>{GDN_BFLOAT16, {1, 3000, 1, 1}},
        {GDN_FLOAT16, packed({70, 2500, 0, 900}, {1, 0, 1, 2, 40, 24})},
        {dtypes().front(), ForwardSizes{1, 2100, 1, 1, 120, 8}},
        {GDN_BFLOAT16, ForwardSizes{1, 2100, 1, 1, 200, 8}}}) {
    ForwardCase c = with_channel_gates(ForwardCase(dtype, sizes));
    set_gates(c, [](int64_t, int64_t channel, double g) { return channel % 2 == 0 ? g / 100 : g; });
    multiply(c.beta, 0.05);
    check_both_passes(c);
  }
}

// Each thread block takes dozens of segments, whose chunks number one to four in no order.
TEST_P(ChannelGatesOnGpu, GradientsOfManySegmentsOfEveryLength) {
  Random random(3);
  Shape lengths(80);
  for (int64_t& length : lengths) length = random.between(0, 150);
  ForwardCase c(GDN_BFLOAT16, packed(lengths, {1, 0, 32, 64, 16, 16}));
  c.use_qk_l2norm = true;
  check(BackwardCase(with_channel_gates(c, GateKind::kBounded)));
}

// The layouts decide which of three kernels forms the gradients.
TEST_P(ChannelGatesOnGpu, GradientsOfViews) {
  for (const Layout layout : kViews) {
    BackwardCase c(small(GDN_BFLOAT16, 150));
    c.formats.v.layout = c.gradient_formats.d_o.layout = layout;
    check(c, "values");
    c.formats.q.layout = c.formats.k.layout = c.formats.g.layout = layout;
    c.gradient_formats.d_q = c.gradient_formats.d_k = c.gradient_formats.d_gates = layout;
    check(c, "keys and gates");
  }
}

TEST_P(ChannelGatesOnGpu, GradientsWithoutOptionalTensors) {
  BackwardCase c(small(GDN_FLOAT16, 150, GateKind::kSoftplus));
  c.formats.g.dtype = GDN_FLOAT16;
  c.d_o = {};
  check(c, "no d_o");
  c = BackwardCase(small(GDN_FLOAT16, 150, GateKind::kBounded));
  c.wants_d_g = false;
  check(c, "no d_g");
}

TEST_P(ChannelGatesOnGpu, GradientsOfManyValueHeadsForOneKeyHead) {
  for (const int heads : {16, 17}) {
    const ForwardCase c(GDN_BFLOAT16, {1, 150, 1, heads, 16, 16});
    check(BackwardCase(with_channel_gates(c)));
  }
}

}  // namespace
}  // namespace gdn::support
