// The choice of a schedule, on the CPU, with the Hopper back end's costs.
#include "cuda/schedule/cost_model.hpp"

#include <gtest/gtest.h>

#include "cuda/chunk/sm90/costs.hpp"
#include "harness/random.hpp"

namespace gdn::schedule {
namespace {

using cuda::hopper::kCosts;

Shape shape_of(int heads, int blocks = 132) { return {blocks, 2, heads / 2, true, true, true}; }

Schedule choose_for(int sequences, int tokens, const Shape& shape) {
  const int width = ceil_div(tokens, kChunk) + kChainCost;
  return choose(sequences, sequences * width, width, shape, kCosts);
}

TEST(CostModel, APromptIsRelayedInHalvesUntilTheHeadsFillHalfTheGpu) {
  const Schedule few = choose_for(1, 2048, shape_of(32));
  EXPECT_EQ(few.method, Method::kRelay);
  EXPECT_EQ(few.sides, 2);
  const Schedule many = choose_for(1, 2048, shape_of(64));
  EXPECT_EQ(many.method, Method::kRelay);
  EXPECT_EQ(many.sides, 1);
}

TEST(CostModel, AFullBatchRunsWholeSequences) {
  EXPECT_EQ(describe(choose_for(8, 4096, shape_of(32))), "whole sequences on 132 blocks");
}

TEST(CostModel, FewHeadsOfALongSequenceAreCutUnlessThatIsForbidden) {
  Shape shape = shape_of(8);
  EXPECT_EQ(choose_for(1, 32768, shape).method, Method::kCuts);
  shape.may_cut = false;
  EXPECT_EQ(choose_for(1, 32768, shape).method, Method::kRelay);
  shape.may_relay = false;
  EXPECT_EQ(choose_for(1, 32768, shape).method, Method::kWhole);
}

TEST(CostModel, TheNumberOfMultiprocessorsCounts) {
  EXPECT_EQ(choose_for(1, 2048, shape_of(32, 68)).sides, 1);
  EXPECT_EQ(choose_for(1, 2048, shape_of(32, 32)).method, Method::kWhole);
}

TEST(CostModel, OnlyBatchesOfManyShortSequencesAreDivided) {
  Shape shape = shape_of(32);
  EXPECT_TRUE(is_worth_dividing(9, 33, shape));
  EXPECT_FALSE(is_worth_dividing(4, 64, shape));
  shape.may_relay = false;
  EXPECT_FALSE(is_worth_dividing(9, 33, shape));
  EXPECT_TRUE(is_worth_dividing(65, 3, shape));
}

BlindSchedule choose_for_packed(int sequences, int tokens, const Shape& shape) {
  return choose_blindly(sequences, ceil_div(tokens, kChunk) + kChainCost, shape, kCosts);
}

TEST(CostModel, TheDeviceChoosesOnlyWhereUnevenLengthsCouldCostMoreThanAsking) {
  const auto expect = [](const BlindSchedule& chosen, Method method, bool may_mix) {
    EXPECT_EQ(chosen.schedule.method, method);
    EXPECT_EQ(chosen.may_mix, may_mix);
  };
  expect(choose_for_packed(4, 64, shape_of(32)), Method::kWhole, false);
  expect(choose_for_packed(2, 1000, shape_of(32)), Method::kRelay, false);
  expect(choose_for_packed(2, 8000, shape_of(32)), Method::kWhole, true);
  expect(choose_for_packed(12, 16384, shape_of(32)), Method::kWhole, true);
  expect(choose_for_packed(12, 16384, shape_of(8)), Method::kCuts, true);
}

TEST(CostModel, EveryScheduleFitsTheGpu) {
  support::Random random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const auto draw = [&](int most) { return static_cast<int>(random.between(1, most)); };
    const Shape shape{3 + draw(141), draw(4), draw(64), true, random.coin(), random.coin()};
    const Schedule chosen = choose_for(draw(1 << draw(8)), draw(1 << draw(15)), shape);
    const int free_blocks = shape.blocks - chosen.units * chosen.sides;
    ASSERT_GE(free_blocks * kCosts.producers_in_block, chosen.units * chosen.producers) << trial;
    ASSERT_EQ(chosen.producers > 0, chosen.method == Method::kRelay) << trial;
    ASSERT_TRUE(shape.may_cut || chosen.method != Method::kCuts) << trial;
    ASSERT_TRUE(shape.may_halve || chosen.sides == 1) << trial;
  }
}

}  // namespace
}  // namespace gdn::schedule
