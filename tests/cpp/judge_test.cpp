// The conformance suite is only as good as its oracle and its judge.
#include <gtest/gtest.h>

#include <cmath>

#include "arrays.hpp"

namespace gdn::support {
namespace {

// S = 2 halves to 1; u = 0.5 (7 - 3) = 2; S = 1 + 3 * 2 = 7; o = 0.25 * 7 * 4.
TEST(Oracle, OneStepInSmallNumbers) {
  reference::ForwardInputs in;
  const auto scalar = [](double value) { return Array({1, 1, 1, 1}, value); };
  in.q = scalar(4);
  in.k = scalar(3);
  in.v = scalar(7);
  in.initial_state = scalar(2);
  in.g = Array({1, 1, 1}, std::log(0.5));
  in.beta = Array({1, 1, 1}, 0.5);
  in.scale = 0.25;
  const reference::ForwardOutputs out = reference::forward(in);
  EXPECT_NEAR(out.final_state.values[0], 7, 1e-14);
  EXPECT_NEAR(out.o.values[0], 7, 1e-14);
}

class Judge : public testing::Test {
 protected:
  std::string failure() const {
    return compare_tokens("o", got, expected, {{0, 10}, {10, 4000}}, kHalfTolerance).failure;
  }

  void SetUp() override {
    fill_tokens(expected, {4000, 4010}, 0);
    got = expected;
    ASSERT_EQ(failure(), "");
  }

  Array expected{{1, 4010, 2, 4}, 1};
  Array got;
};

TEST_F(Judge, LocatesOneNan) {
  got(0, 17, 1, 2) = kNan;
  EXPECT_EQ(failure(),
            "1/4 heads bad, seq 1 head 1: error inf > 0.012; 1/3990 tokens from 7, there 1/4 off, "
            "o[0,17,1,2] = nan not 1");
}

TEST_F(Judge, SeesOneBadHeadOfAShortSequence) {
  got(0, 3, 0, 0) = 1.1;
  EXPECT_TRUE(failure().starts_with("1/4 heads bad, seq 0 head 0")) << failure();
}

TEST_F(Judge, SeesOneBadChunkOfALongSequence) {
  fill_tokens(got, {10 + 640, 10 + 704}, 1.05);
  EXPECT_NE(failure().find("64/3990 tokens from 640"), std::string::npos) << failure();
}

TEST_F(Judge, SeesPaddingThatIsNotZero) {
  got(0, 4009, 1, 3) = 1e-20;
  EXPECT_TRUE(failure().starts_with("padding o[0,4009,1,3]")) << failure();
}

TEST_F(Judge, SeesOneBadElement) {
  got(0, 5, 0, 0) = 1.0003;
  EXPECT_EQ(compare_elements("o", got, expected, 2e-4).failure, "");
  EXPECT_NE(compare_elements("o", got, expected, 1e-4).failure, "");
}

TEST(StrayWrites, AreSeenInInputsAndAroundOutputsAndWorkspace) {
  ForwardCase c(GDN_FLOAT32, {1, 3, 1, 1, 4, 4});
  c.formats.o = Layout::kOddRows;
  ForwardCall call(c, {});
  call.run();
  EXPECT_EQ(call.stray_write(), "");
  static_cast<char*>(call.context.workspace)[call.context.workspace_bytes + 1] = 0;
  EXPECT_EQ(call.stray_write(), "wrote around workspace");
  static_cast<float*>(call.args.v->data)[0] = 0;
  EXPECT_EQ(call.stray_write(), "wrote in or around input v");
  static_cast<float*>(call.args.o->data)[4] = 0;
  EXPECT_EQ(call.stray_write(), "wrote around o");
}

}  // namespace
}  // namespace gdn::support
