// The C++ wrapper passes each argument to the right place.
#include <gtest/gtest.h>

#include <type_traits>

#include "gated_delta/gated_delta.hpp"
#include "random_case.hpp"
#include "support/stage_case.hpp"

namespace gdn::support {
namespace {

namespace gd = gated_delta;

static_assert(!std::is_constructible_v<gd::Tensor, const float*, gd::Tensor::Sizes>);
static_assert(!std::is_constructible_v<gd::Tensor, gd::ConstTensor>);

gd::Tensor wrap(const gdn_tensor* view) { return view == nullptr ? gd::Tensor() : *view; }

template <class How>
auto forward(const ForwardCall& call, const How& how) {
  const gdn_chunk_gated_delta_rule_args& a = call.args;
  return gd::chunk_gated_delta_rule(wrap(a.q), wrap(a.k), wrap(a.v), wrap(a.g), wrap(a.beta),
                                    wrap(a.o),
                                    {.scale = call.inputs.scale,
                                     .initial_state = wrap(a.initial_state),
                                     .final_state = wrap(a.final_state),
                                     .cu_seqlens = wrap(a.cu_seqlens),
                                     .A_log = wrap(a.A_log),
                                     .dt_bias = wrap(a.dt_bias),
                                     .use_qk_l2norm = call.inputs.use_qk_l2norm,
                                     .use_beta_sigmoid = call.inputs.use_beta_sigmoid,
                                     .allow_neg_eigval = call.inputs.allow_neg_eigval,
                                     .state_v_first = call.inputs.state_v_first,
                                     .tiled_heads = call.inputs.tiled_heads},
                                    how);
}

TEST(CppApi, WholeOperatorWithRandomOptions) {
  for (int seed = 0; seed < 20; ++seed) {
    const ForwardCall call(random_case(seed, {GDN_FLOAT32}), {});
    forward(call, gd::Context{});
    EXPECT_EQ(call.verify().failure, "") << call.inputs.summary();
  }
}

TEST(CppApi, Stages) {
  StageCase c(GDN_FLOAT32, {1, 70, 2, 16, 16});
  c.scale = 0.5;
  for (const Stage stage : kStages) {
    const StageCall call(stage, c, {});
    const auto t = [&](const char* name) { return call[name].view; };
    switch (stage) {
      case Stage::kCumsum:
        gd::chunk_cumsum(t("g"), t("g_sum"));
        break;
      case Stage::kWyMatrix:
        gd::chunk_wy_matrix(t("k"), t("beta"), t("g"), t("A"));
        break;
      case Stage::kRecomputeWu:
        gd::recompute_w_u(t("k"), t("v"), t("beta"), t("A"), t("g"), t("w"), t("u"));
        break;
      case Stage::kFwdH:
        gd::chunk_fwd_h(t("k"), t("w"), t("u"), t("g"), t("h"), t("v_new"), {.threads = 1});
        break;
      case Stage::kFwdO:
        gd::chunk_fwd_o(t("q"), t("k"), t("v_new"), t("h"), t("g"), t("o"), c.scale);
        break;
    }
    EXPECT_EQ(call.verify().failure, "") << name_of(stage);
  }
}

TEST(CppApi, PlanThenRunInTheCallersWorkspace) {
  const ForwardCall call(ForwardCase(GDN_FLOAT32), {});
  gd::Context context{.backend = gd::Backend::kCpu, .threads = 3};
  const gd::Plan plan = forward(call, gd::PlanOnly{context});
  EXPECT_EQ(plan.backend, gd::Backend::kCpu);
  EXPECT_TRUE(plan.reason.ends_with("forced by context.backend")) << plan.reason;
  EXPECT_TRUE(call["o"].is_unchanged());

  std::vector<std::byte> workspace(plan.workspace_bytes);
  context.workspace = workspace.data();
  context.workspace_bytes = workspace.size() - 1;
  EXPECT_THROW(forward(call, context), gd::Error);
  context.workspace_bytes = workspace.size();
  forward(call, context);
  EXPECT_EQ(call.verify().failure, "");
}

TEST(CppApi, TensorsAreDenseUnlessGivenStrides) {
  const float g[] = {1, 10, 2, 20};
  std::vector<float> sum(4);
  gd::chunk_cumsum({g, {1, 2, 2}}, {sum.data(), {1, 2, 2}});
  EXPECT_EQ(sum, (std::vector<float>{1, 10, 3, 30}));
  gd::chunk_cumsum({g, gd::DType::kFloat32, {1, 2, 2}, {4, 1, 2}}, {sum.data(), {1, 2, 2}});
  EXPECT_EQ(sum, (std::vector<float>{1, 2, 11, 22}));
  EXPECT_THROW(gd::ConstTensor(g, gd::DType::kFloat32, {1, 2, 2}, {1}), gd::Error);
  EXPECT_THROW(gd::ConstTensor(g, {1, 1, 1, 1, 1, 1, 1}), gd::Error);
}

TEST(CppApi, ErrorsCarryStatusAndMessage) {
  const float g = 0;
  try {
    gd::chunk_cumsum({&g, {1, 1, 1}}, {});
    FAIL() << "no exception";
  } catch (const gd::Error& error) {
    EXPECT_EQ(error.status(), GDN_INVALID_ARGUMENT);
    EXPECT_STREQ(error.what(), "g_sum: got null, expected a tensor [B, T, H]");
  }
}

}  // namespace
}  // namespace gdn::support
