// The whole operator: sizes, options, dtypes and views.
#include <cmath>
#include <numeric>
#include <utility>

#include "arrays.hpp"
#include "cases.hpp"
#include "conformance.hpp"
#include "random_case.hpp"
#include "shared_rows.hpp"

namespace gdn::support {
namespace {

class Forward : public Conformance {};
GDN_TEST_ON_EVERY_BACKEND(Forward);

TEST_P(Forward, OneChunkFromZero) {
  for (const gdn_dtype dtype : dtypes()) {
    ForwardCase c(dtype, {.tokens = 64, .key_heads = 1, .value_heads = 1});
    c.initial_state = {};
    check(c);
  }
}

TEST_P(Forward, Base) {
  for (const gdn_dtype dtype : dtypes()) check(ForwardCase(dtype));
}

TEST_P(Forward, LengthsAroundChunkEdges) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const int tokens : {1, 2, 15, 16, 17, 63, 64, 65, 128, 129, 321}) {
      check(ForwardCase(dtype, {.batch = 2, .tokens = tokens, .key_heads = 1, .value_heads = 2}));
    }
  }
}

TEST_P(Forward, HeadSizes) {
  const std::pair<int, int> sizes[] = {{8, 8},     {60, 60},  {64, 64},   {128, 64}, {100, 100},
                                       {96, 192},  {64, 256}, {256, 512}, {1, 33},   {7, 1},
                                       {129, 130}, {255, 7},  {128, 512}};
  for (const gdn_dtype dtype : dtypes()) {
    for (const auto& [key_dim, value_dim] : sizes) {
      ForwardCase c(dtype, {1, 150, 1, 2, key_dim, value_dim});
      c.state_v_first = dtype == GDN_FLOAT16;
      check(c);
    }
  }
}

TEST_P(Forward, OptionalTensorsInEveryCombination) {
  for (int given = 0; given < 8; ++given) {
    ForwardCase c(GDN_BFLOAT16, {.tokens = 130});
    if ((given & 1) == 0) c.g = {};
    if ((given & 2) == 0) c.initial_state = {};
    c.output_final_state = (given & 4) != 0;
    check(c);
  }
}

TEST_P(Forward, Scale) {
  for (const float scale : {1.0F, -0.3F, 0.0F}) {
    ForwardCase c(GDN_BFLOAT16, {.tokens = 100});
    c.scale = scale;
    check(c, text("scale=", scale));
  }
}

TEST_P(Forward, L2NormWithAZeroRow) {
  for (const gdn_dtype dtype : dtypes()) {
    // At 1e-4 the epsilon is nearly half of the sum; at 300 a float16 square overflows.
    for (const double deviation : {3.0, 1e-4, 300.0}) {
      ForwardCase c(dtype);
      Random random(2);
      c.q = random.gaussian(c.q.shape, deviation);
      c.k = random.gaussian(c.k.shape, deviation);
      fill_tokens(c.q, {5, 6}, 0);
      fill_tokens(c.k, {70, 71}, 0);
      c.use_qk_l2norm = true;
      check(c, text("deviation=", deviation));
    }
  }
}

TEST_P(Forward, RawGates) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const double reach : {3.0, 100.0}) {
      ForwardCase c(dtype);
      Random random(2);
      c.g = random.uniform(c.g.shape, -reach, reach);
      c.formats.g.dtype = dtype;
      c.a_log = Array({4});
      c.a_log.values = {std::log(0.001), std::log(0.05), 0, std::log(16)};
      check(c, text("reach=", reach));
      c.dt_bias = random.uniform({4}, -6, 1);
      c.formats.gate_parameters = {dtype, Layout::kEveryOther};
      check(c, text("dt_bias reach=", reach));
    }
  }
}

TEST_P(Forward, BetaSigmoid) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const bool doubled : {false, true}) {
      ForwardCase c(dtype);
      c.beta = Random(2).gaussian(c.beta.shape, 2);
      c.beta(0, 3, 0) = 200;
      c.beta(0, 4, 0) = -200;
      c.formats.beta.dtype = dtype;
      c.use_beta_sigmoid = true;
      c.allow_neg_eigval = doubled;
      check(c);
    }
  }
}

// bfloat16 holds sigmoid(0.5) as 0.6211. With float16 keys, a product's operand holds it as 0.6226.
TEST_P(Forward, BetaIsNotRoundedToItsDtypeAfterTheSigmoid) {
  const ForwardCase c = one_hot_write(is_hopper() ? GDN_FLOAT16 : GDN_FLOAT32);
  EXPECT_NEAR(run(c).final_state(0, 0, 3, 7), 0.622459, is_hopper() ? 5e-4 : 1e-5);
}

TEST_P(Forward, StateIsNotTransposed) {
  for (const bool v_first : {false, true}) {
    ForwardCase c(GDN_BFLOAT16, {1, 1, 1, 1});
    for (Array* array : {&c.q, &c.g, &c.beta, &c.initial_state}) fill(*array, 0);
    c.initial_state(0, 0, 3, 7) = 1;
    c.q(0, 0, 0, 3) = 1;
    c.scale = 1;
    c.state_v_first = v_first;
    Array one_hot(c.v.shape);
    one_hot(0, 0, 0, 7) = 1;
    const ForwardOutputs got = run(c);
    expect(compare_elements("o", got.o, one_hot, 1e-6), c.summary());
    expect(compare_elements("S", got.final_state, c.initial_state, 1e-6), c.summary());
  }
}

TEST_P(Forward, GroupedAndTiledHeads) {
  for (const int group : {1, 2, 3, 4, 8}) {
    for (const bool tiled : {false, true}) {
      ForwardCase c(GDN_BFLOAT16, {.tokens = 100, .key_heads = 2, .value_heads = 2L * group});
      c.tiled_heads = tiled;
      check(c);
    }
  }
}

TEST_P(Forward, MixedGateStateAndIndexDtypes) {
  ForwardCall first(ForwardCase(GDN_BFLOAT16), target());
  first.run();
  const ForwardOutputs earlier = first.outputs();
  for (int turn = 0; turn < 9; ++turn) {
    ForwardCase c(dtypes()[turn % dtypes().size()], packed({70, 30}));
    c.formats.g.dtype = kFloatTypes[turn / 3];
    c.formats.beta.dtype = kFloatTypes[(turn + 1) % 3];
    c.formats.initial_state.dtype = kFloatTypes[(turn + turn / 3) % 3];
    c.formats.cu_seqlens.dtype = turn % 2 == 0 ? GDN_INT32 : GDN_INT64;
    check(c);
  }
  expect(same_bits(first.outputs(), earlier), "the first call's outputs");
}

TEST_P(Forward, MixedQkvDtypes) {
  for (int mix = 0; mix < 27; ++mix) {
    ForwardCase c(kFloatTypes[mix % 3], {1, 70, 1, 2, 64, 40});
    c.formats.k.dtype = kFloatTypes[mix / 3 % 3];
    c.formats.v.dtype = kFloatTypes[mix / 9];
    check(c);
  }
}

TEST_P(Forward, InputViews) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const Layout layout : kViews) {
      ForwardCase c(dtype, {.batch = 2, .tokens = 100});
      auto& f = c.formats;
      for (Format* format : {&f.q, &f.k, &f.v, &f.g, &f.beta, &f.initial_state}) {
        format->layout = layout;
      }
      check(c);
    }
  }
}

TEST_P(Forward, OneMisalignedInput) {
  for (int which = 0; which < 3; ++which) {
    ForwardCase c(GDN_BFLOAT16, {.tokens = 100});
    std::array{&c.formats.q, &c.formats.k, &c.formats.v}[which]->layout = Layout::kOffByOne;
    check(c);
  }
}

TEST_P(Forward, OutputViews) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const Layout layout : kViews) {
      ForwardCase c(dtype, {.tokens = 120, .offsets = {3, 70, 100}});
      c.formats.final_state = layout;
      check(c);
      c.formats.o = layout;
      c.state_v_first = true;
      check(c);
    }
  }
}

TEST_P(Forward, InputsCutFromSharedRows) {
  for (const gdn_dtype dtype : dtypes()) {
    ForwardCall call(ForwardCase(dtype, {.batch = 2, .tokens = 100}), target());
    const SharedRows rows(call, call.inputs);
    call.run();
    expect(call.verify(), call.inputs.summary());
  }
}

TEST_P(Forward, BroadcastInputs) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (int axis = 0; axis < 3; ++axis) {
      ForwardCall call(ForwardCase(dtype, {.batch = 2, .tokens = 100}), target());
      ForwardCase& c = call.inputs;
      const std::pair<const char*, Array*> inputs[] = {
          {"q", &c.q}, {"k", &c.k},       {"v", &c.v},
          {"g", &c.g}, {"beta", &c.beta}, {"initial_state", &c.initial_state}};
      for (const auto& [name, array] : inputs) {
        if (axis == 1 && array == &c.k) continue;  // repeated keys have tests of their own
        broadcast(call[name].view, *array, axis);
      }
      call.run();
      expect(call.verify(), text("stride 0 on axis ", axis, ' ', c.summary()));
    }
  }
}

TEST_P(Forward, ResumesFromItsOwnFinalState) {
  for (const gdn_dtype dtype : main_dtypes()) {
    const ForwardCall whole(ForwardCase(dtype, {1, 300, 1, 2}), target());
    const ForwardOutputs expected = reference::forward(whole.inputs);
    std::vector<int64_t> every_token(300);
    std::iota(every_token.begin(), every_token.end(), 1);
    for (const auto& ends : {Shape{1, 300}, Shape{63, 300}, Shape{64, 300}, Shape{65, 300},
                             Shape{299, 300}, every_token}) {
      ForwardOutputs got{Array(expected.o.shape), whole.inputs.initial_state};
      int64_t begin = 0;
      for (const int64_t end : ends) {
        ForwardCase part = slice_tokens(whole.inputs, {begin, end});
        part.initial_state = got.final_state;
        const ForwardOutputs step = run(part);
        std::copy_n(step.o.values.begin(), step.o.size(), &got.o(0, begin));
        got.final_state = step.final_state;
        begin = end;
      }
      const double tolerance = whole.inputs.tolerance();
      expect(compare_tokens("o", got.o, expected.o, {{0, 300}}, tolerance) +=
             compare_states("S", got.final_state, expected.final_state, tolerance),
             text(name_of(dtype), ' ', ends.size(), " parts, the first of ", ends[0]));
    }
  }
}

TEST_P(Forward, RandomOptions) {
  for (int seed = 0; seed < 80; ++seed) check(random_case(seed, dtypes()), text("seed=", seed));
}

}  // namespace
}  // namespace gdn::support
