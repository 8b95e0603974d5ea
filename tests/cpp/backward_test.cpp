// The backward pass: sizes, options, dtypes and views.
#include <cmath>
#include <utility>

#include "arrays.hpp"
#include "cases.hpp"
#include "conformance.hpp"
#include "random_case.hpp"

namespace gdn::support {
namespace {

class Backward : public Conformance {};
GDN_TEST_ON_EVERY_BACKEND(Backward);

// Inputs like a model's are held to tighter tolerances than hard ones.
BackwardCase ordinary(ForwardCase forward) {
  BackwardCase c(std::move(forward));
  c.half_tolerance = 0.008;
  c.half_gate_tolerance = 0.02;
  return c;
}

TEST_P(Backward, OneChunkFromZero) {
  for (const gdn_dtype dtype : dtypes()) {
    ForwardCase forward(dtype, {1, 64, 1, 1});
    forward.initial_state = {};
    BackwardCase c = ordinary(forward);
    c.d_final_state = {};
    check(c);
  }
}

TEST_P(Backward, Base) {
  for (const gdn_dtype dtype : dtypes()) check(ordinary(ForwardCase(dtype)));
}

TEST_P(Backward, LengthsAroundChunkAndSegmentEdges) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const int tokens : {1, 2, 15, 17, 63, 64, 65, 127, 128, 129, 192, 193, 257}) {
      check(BackwardCase(dtype, {2, tokens, 1, 2}));
    }
  }
}

TEST_P(Backward, HeadSizes) {
  const std::pair<int, int> sizes[] = {{8, 8},     {60, 60},  {64, 64},   {128, 64}, {100, 100},
                                       {96, 192},  {64, 256}, {256, 512}, {1, 33},   {7, 1},
                                       {129, 130}, {255, 7},  {40, 264}};
  for (const gdn_dtype dtype : dtypes()) {
    for (const auto& [key_dim, value_dim] : sizes) {
      BackwardCase c(dtype, {1, 150, 1, 2, key_dim, value_dim});
      c.state_v_first = dtype == GDN_FLOAT16;
      // Keys of one element are all parallel.
      if (key_dim == 1) c.half_gate_tolerance = kGradientFactor * kParallelKeysTolerance;
      check(c);
    }
  }
}

TEST_P(Backward, OptionalTensorsInEveryCombination) {
  for (int given = 0; given < 16; ++given) {
    BackwardCase c = ordinary(two_heads(130));
    if ((given & 1) == 0) c.g = {};
    if ((given & 2) == 0) c.initial_state = {};
    if ((given & 4) == 0) c.d_o = {};
    if ((given & 8) == 0) c.d_final_state = {};
    check(c);
  }
}

TEST_P(Backward, EachOptionalGradientAloneAndNone) {
  for (int wanted = 0; wanted < 5; ++wanted) {
    BackwardCase c(with_every_fused_option(ForwardCase(GDN_BFLOAT16, {1, 130, 1, 4, 64, 64})));
    c.wants_d_g = wanted == 0;
    c.wants_d_initial_state = wanted == 1;
    c.wants_d_a_log = wanted == 2;
    c.wants_d_dt_bias = wanted == 3;
    check(c, text("wanted=", wanted));
  }
}

TEST_P(Backward, IgnoresTheForwardOutputs) {
  BackwardCall call(BackwardCase(two_heads(70)), target());
  call.forward.args.o = nullptr;
  call.forward.args.final_state = call.args.d_q;
  call.run();
  expect(call.verify(), "");
}

TEST_P(Backward, Scale) {
  for (const float scale : {1.0F, -0.3F, 0.0F}) {
    BackwardCase c = ordinary(two_heads(100));
    c.scale = scale;
    check(c, text("scale=", scale));
  }
}

TEST_P(Backward, L2Norm) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const double deviation : {3.0, 1e-4, 300.0}) {
      BackwardCase c = ordinary(two_heads(130, dtype));
      Random random(2);
      c.q = random.gaussian(c.q.shape, deviation);
      c.k = random.gaussian(c.k.shape, deviation);
      c.use_qk_l2norm = true;
      check(c, text("deviation=", deviation));
      if (deviation != 3) continue;
      fill_tokens(c.q, {5, 6}, 0);
      fill_tokens(c.k, {70, 71}, 0);
      check(c, "zero rows");
    }
  }
}

TEST_P(Backward, RawGates) {
  for (const gdn_dtype dtype : dtypes()) {
    BackwardCase c(dtype, {1, 200, 1, 4});
    Random random(2);
    c.g = random.uniform(c.g.shape, -3, 3);
    c.formats.g.dtype = dtype;
    c.a_log = Array({4});
    c.a_log.values = {std::log(0.001), std::log(0.05), 0, std::log(16)};
    check(c);
    for (int t = 0; t < 200; t += 5) fill_tokens(c.g, {t, t + 1}, 100 - t);
    c.dt_bias = random.uniform({4}, -6, 1);
    c.formats.gate_parameters = {dtype, Layout::kEveryOther};
    check(c, "dt_bias, g to 100");
  }
}

TEST_P(Backward, BetaSigmoid) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const bool doubled : {false, true}) {
      BackwardCase c = ordinary(two_heads(130, dtype));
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

TEST_P(Backward, EveryFusedOption) {
  for (const gdn_dtype dtype : dtypes()) {
    check(BackwardCase(with_every_fused_option(ForwardCase(dtype, {.batch = 2, .tokens = 150}))));
  }
}

TEST_P(Backward, StateGradientIsNotTransposed) {
  for (const bool v_first : {false, true}) {
    BackwardCase c(GDN_BFLOAT16, {1, 1, 1, 1});
    for (Array* array : {&c.q, &c.g, &c.beta, &c.d_o, &c.d_final_state}) fill(*array, 0);
    c.q(0, 0, 0, 3) = c.d_o(0, 0, 0, 7) = c.d_final_state(0, 0, 5, 9) = 1;
    c.scale = 1;
    c.state_v_first = v_first;
    Array two_hot = c.d_final_state;
    two_hot(0, 0, 3, 7) = 1;
    expect(compare_elements("d_S0", run(c).initial_state, two_hot, 1e-6), c.summary());
  }
}

TEST_P(Backward, GroupedAndTiledHeads) {
  for (const int group : {1, 2, 3, 8}) {
    for (const bool tiled : {false, true}) {
      BackwardCase c = ordinary(ForwardCase(GDN_BFLOAT16, {1, 130, 2, 2L * group, 64, 64}));
      c.tiled_heads = tiled;
      check(c);
    }
  }
}

TEST_P(Backward, MixedGateStateAndIndexDtypes) {
  for (int turn = 0; turn < 9; ++turn) {
    BackwardCase c(dtypes()[turn % dtypes().size()], packed({70, 30}, {1, 0, 1, 2, 64, 64}));
    c.formats.g.dtype = kFloatTypes[turn / 3];
    c.formats.beta.dtype = kFloatTypes[(turn + 1) % 3];
    c.formats.initial_state.dtype = kFloatTypes[(turn + turn / 3) % 3];
    c.gradient_formats.d_final_state.dtype = kFloatTypes[(turn + 2 * (turn / 3)) % 3];
    c.formats.cu_seqlens.dtype = turn % 2 == 0 ? GDN_INT32 : GDN_INT64;
    check(c);
  }
}

// Each pair of tensors meets in every pair of dtypes.
TEST_P(Backward, MixedQkvAndOutputGradientDtypes) {
  for (int a = 0; a < 3; ++a) {
    for (int b = 0; b < 3; ++b) {
      BackwardCase c(kFloatTypes[a], {1, 140, 1, 2, 64, 40});
      c.gradient_formats.d_o.dtype = kFloatTypes[b];
      check(c);
      c.formats.k.dtype = kFloatTypes[(a + b) % 3];
      c.formats.v.dtype = kFloatTypes[(a + 2 * b) % 3];
      check(c);
    }
  }
}

TEST_P(Backward, InputViews) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const Layout layout : kViews) {
      BackwardCase c(dtype, {2, 100, 2, 2, 64, 72});
      auto& f = c.formats;
      for (Format* format : {&f.q, &f.k, &f.v, &f.g, &f.beta, &f.initial_state,
                             &c.gradient_formats.d_o, &c.gradient_formats.d_final_state}) {
        format->layout = layout;
      }
      check(c);
    }
  }
}

TEST_P(Backward, OneMisalignedInput) {
  for (int which = 0; which < 4; ++which) {
    BackwardCase c(two_heads(100));
    auto& f = c.formats;
    std::array{&f.q, &f.k, &f.v, &c.gradient_formats.d_o}[which]->layout = Layout::kOffByOne;
    check(c);
  }
}

TEST_P(Backward, OutputViews) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const Layout layout : kViews) {
      BackwardCase c(
          with_every_fused_option(ForwardCase(dtype, {1, 120, 2, 4, 64, 72, {3, 70, 100}})));
      auto& f = c.gradient_formats;
      f.d_gates = layout;
      if (is_hopper()) check(c);
      f.d_q = f.d_k = f.d_v = f.d_initial_state = layout;
      c.state_v_first = dtype == GDN_FLOAT32;
      check(c);
    }
  }
}

// The gradient of a sum or a mean has stride zero on the axes that were reduced.
TEST_P(Backward, BroadcastIncomingGradients) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const Shape& axes : {Shape{0}, Shape{1}, Shape{2}, Shape{3}, Shape{0, 1, 2, 3}}) {
      BackwardCall call(BackwardCase(dtype, {2, 100, 1, 2}), target());
      for (const int64_t axis : axes) {
        broadcast(call["d_o"].view, call.settings.d_o, axis);
        broadcast(call["d_final_state"].view, call.settings.d_final_state, axis);
      }
      call.use_saved();
      call.run_step();
      expect(call.verify(),
             text(name_of(dtype), ", stride 0 on ", axes.size(), " axes from ", axes[0]));
    }
  }
}

TEST_P(Backward, RandomOptions) {
  for (int seed = 0; seed < 50; ++seed)
    check(random_backward_case(seed, dtypes()), text("seed=", seed));
}

}  // namespace
}  // namespace gdn::support
