// The five stages, each against its own oracle.
#include <cmath>
#include <limits>

#include "arrays.hpp"
#include "conformance.hpp"
#include "far_rows.hpp"

namespace gdn::support {
namespace {

const ForwardSizes kChainedSizes{2, 200, 2, 2, 64, 96};

class Stages : public Conformance {
 protected:
  // Each stage takes the outputs of those before it. The last must give the token loop's.
  void check_chained(ForwardCase whole, const std::string& label = "") {
    whole.initial_state = {};
    const ForwardCall rounded(whole, target());
    StageCase c(whole.formats.q.dtype, {2, 200, 2, 64, 96});
    c.arrays["q"] = whole.q;
    c.arrays["k"] = whole.k;
    c.arrays["v"] = whole.v;
    c.arrays["g"] = whole.g;
    c.arrays["beta"] = whole.beta;
    for (const Stage stage : kStages) {
      StageCall call(stage, c, target());
      call.run();
      for (const auto& [name, tensor] : call.tensors) {
        if (tensor.is_output) c.arrays[name] = tensor.read();
      }
    }
    expect(compare_tokens("o", c.arrays["o"], reference::forward(rounded.inputs).o,
                          sequences_of(whole), whole.tolerance()),
           text(label, ' ', c.summary()));
  }
};
GDN_TEST_ON(Stages, GDN_BACKEND_CPU, GDN_BACKEND_PORTABLE);

TEST_P(Stages, LeaderboardShapes) {
  const StageSizes shapes[] = {{1, 64, 2, 64, 64}, {2, 128, 4, 64, 64}, {1, 256, 4, 64, 128}};
  for (const StageSizes sizes : shapes) {
    check_stages(StageCase(GDN_FLOAT32, sizes, Gates::kSlow), "slow");
    check_stages(StageCase(GDN_FLOAT32, sizes, Gates::kBoard), "board");
    check_stages(StageCase(GDN_FLOAT32, sizes, Gates::kNone), "no gates");
  }
}

TEST_P(Stages, ManyChunksWithoutDecay) {
  for (const gdn_dtype dtype : kFloatTypes) {
    check_stages(StageCase(dtype, {1, 1024, 2, 128, 128}, Gates::kNone));
  }
  check_stages(StageCase(GDN_FLOAT32, {2, 1024, 3, 100, 100}));
}

// With few heads a GPU gives chunk_fwd_h narrower slices, and each block of chunk_fwd_o one task.
TEST_P(Stages, FewAndManyHeads) {
  for (const int heads : {1, 30}) {
    for (const int key_dim : {36, 108}) {
      const StageCase c(GDN_FLOAT32, {1, 390, heads, key_dim, 44});
      check(Stage::kFwdH, c);
      check(Stage::kFwdO, c);
    }
  }
}

TEST_P(Stages, RaggedLengths) {
  for (const gdn_dtype dtype : kFloatTypes) {
    for (const int tokens : {1, 15, 63, 65, 130}) {
      check_stages(StageCase(dtype, {2, tokens, 2, 64, 64}));
    }
  }
}

TEST_P(Stages, HeadSizes) {
  const std::pair<int, int> sizes[] = {{1, 1},    {7, 7},     {1, 100},  {100, 7},  {100, 100},
                                       {96, 192}, {128, 128}, {129, 65}, {256, 512}};
  for (const gdn_dtype dtype : kFloatTypes) {
    for (const auto& [key_dim, value_dim] : sizes) {
      check_stages(StageCase(dtype, {1, 200, 2, key_dim, value_dim}));
    }
  }
}

TEST_P(Stages, NothingToDo) {
  check_stages(StageCase(GDN_FLOAT32, {2, 0, 2, 64, 64}));
  check_stages(StageCase(GDN_FLOAT32, {0, 70, 2, 64, 64}));
}

TEST_P(Stages, MixedDtypes) {
  StageCase c(GDN_FLOAT32, {2, 150, 2, 64, 40});
  for (int seed = 0; seed < 12; ++seed) {
    Random random(seed);
    std::string label;
    for (auto& [name, format] : c.formats) {
      format.dtype = random.pick(kFloatTypes);
      if (format.dtype != GDN_FLOAT32) label += text(name, ':', name_of(format.dtype), ' ');
    }
    check_stages(c, label);
  }
}

TEST_P(Stages, Views) {
  for (const gdn_dtype dtype : main_dtypes()) {
    StageCase c(dtype, {2, 150, 2, 64, 72});
    for (const Layout layout : kViews) {
      for (auto& entry : c.formats) entry.second.layout = layout;
      check_stages(c, name_of(layout));
    }
  }
}

TEST_P(Stages, OneMisalignedTensor) {
  StageCase c(GDN_FLOAT32, {1, 130, 1, 64, 64});
  for (auto& [name, format] : c.formats) {
    format.layout = Layout::kOffByOne;
    check_stages(c, name + " off by one");
    format.layout = Layout::kDense;
  }
}

TEST_P(Stages, DenseMatrixWhoseColumnsPastTheLastTokenAreIgnored) {
  for (const gdn_dtype dtype : kFloatTypes) {
    StageCase c(dtype, {1, 150, 2, 64, 100});
    Array& a = c.arrays["A"];
    a = Random(2).gaussian(a.shape, 0.3);
    for (int64_t at = a.offset(0, 128); at < a.size(); ++at) {
      if (at % 64 >= 150 - 128) a.values[at] = kNan;
    }
    check(Stage::kRecomputeWu, c);
  }
}

TEST_P(Stages, MatrixOfRepeatedKeysIsStableAndExactlyTriangular) {
  for (const double beta : {1.0, 2.0}) {
    StageCase c(GDN_FLOAT32, {1, 100, 1, 128, 8}, Gates::kNone);
    fill_with_one_key(c.arrays["k"]);
    fill(c.arrays["beta"], beta);
    StageCall call(Stage::kWyMatrix, c, target());
    call.run();
    expect(call.verify(), text("beta=", beta));
    const Array a = call["A"].read();
    int above_diagonal = 0;
    for (int t = 0; t < 100; ++t) {
      for (int column = t % 64 + 1; column < 64; ++column)
        above_diagonal += a(0, t, 0, column) != 0;
    }
    EXPECT_EQ(above_diagonal, 0);
  }
}

TEST_P(Stages, Scale) {
  StageCase c(GDN_FLOAT32, {1, 130, 2, 64, 64});
  for (const float scale : {0.25F, -0.1F, 0.0F}) {
    c.scale = scale;
    check(Stage::kFwdO, c, text("scale=", scale));
  }
}

TEST_P(Stages, ChainedTheyEqualTheWholeOperator) {
  for (const gdn_dtype dtype : kFloatTypes) check_chained(ForwardCase(dtype, kChainedSizes));
}

TEST_P(Stages, ChainedTheyKeepTheGatesAfterAReset) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const double reset : {-1e6, -1e8, -std::numeric_limits<double>::infinity()}) {
      ForwardCase c(dtype, kChainedSizes);
      for (const int token : {70, 128, 131, 191}) fill_tokens(c.g, {token, token + 1}, reset);
      check_chained(c, text("g=", reset));
    }
  }
}

TEST_P(Stages, SumOfGatesKeepsANan) {
  StageCase c(GDN_FLOAT32, {1, 8, 1, 4, 4});
  c.arrays["g"](0, 5, 0) = kNan;
  StageCall call(Stage::kCumsum, c, target());
  call.run();
  EXPECT_TRUE(std::isnan(call["g_sum"].read()(0, 7, 0)));
}

TEST_P(Stages, LargeCountOfChunks) { check_stages(StageCase(GDN_FLOAT32, {2100, 1, 32, 4, 4})); }

TEST_P(Stages, LargeBatchStrides) {
  if (GetParam() == GDN_BACKEND_CPU) GTEST_SKIP() << "needs gigabytes";
  const StageCase c(GDN_FLOAT32, {3, 100, 2, 64, 64});
  for (const Stage stage : kStages) {
    StageCall call(stage, c, target());
    run_with_far_rows(call);
    expect(call.verify(), name_of(stage));
  }
}

}  // namespace
}  // namespace gdn::support
