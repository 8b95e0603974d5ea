// The scheduling of uneven packed batches, on the CPU, with the Hopper back end's costs.
#include "cuda/schedule/mix.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "cuda/chunk/sm90/costs.hpp"
#include "harness/random.hpp"

namespace gdn::schedule {
namespace {

using cuda::hopper::kCosts;

constexpr Shape kThirtyTwoHeads{132, 2, 16, true, true, false};

// Of the widths in classes [first, end).
Tally tally(const std::vector<int>& widths, int first = 0, int end = kClasses) {
  Tally found{};
  for (const int width : widths) {
    const int its_class = class_of(width, std::ranges::max(widths));
    if (its_class >= first && its_class < end)
      found = {found.count + 1, found.sum + width, std::max(found.widest, width)};
  }
  return found;
}

Mix mix_of(int index, const std::vector<int>& widths, int shorts, const Shape& shape) {
  const int classes = classes_in_mix(index);
  return mix_at(index, tally(widths, 0, classes), tally(widths, classes), shorts, shape, kCosts);
}

Mix best_mix(const std::vector<int>& widths, int shorts = 0) {
  Mix best = unmixed(tally(widths), kThirtyTwoHeads, kCosts);
  for (int index = 0; index < kMixes; ++index) {
    const Mix other = mix_of(index, widths, shorts, kThirtyTwoHeads);
    if (other.time <= best.time) best = other;
  }
  return best;
}

std::vector<int> random_widths(support::Random& random) {
  std::vector<int> widths(random.between(1, 40));
  for (int& width : widths)
    width = kChainCost + static_cast<int>(random.between(0, int64_t{1} << random.between(0, 9)));
  return widths;
}

TEST(Mix, TheLongestSequenceIsRelayedBesideTheOthers) {
  const Mix mix = best_mix({146, 70, 29, 16, 14, 10, 8, 6, 6, 6, 6, 6});
  EXPECT_EQ(describe(mix.relay), "a relay on 32 blocks, with 128 producers");
  EXPECT_EQ(mix.rest.widest, 70);
  EXPECT_EQ(mix.teams, 34);
}

TEST(Mix, ARelayLeavesBlocksToRowsThatDecode) {
  EXPECT_EQ(best_mix({37}).relay.sides, 2);
  EXPECT_LT(best_mix({37}, 8).relay.blocks, best_mix({37}).relay.blocks);
}

TEST(Mix, AnEvenBatchThatFillsTheGpuIsNotMixed) {
  const std::vector<int> widths(4, 13);
  EXPECT_FALSE(best_mix(widths).relays());
  EXPECT_FALSE(is_worth_planning(tally(widths), kThirtyTwoHeads));
  EXPECT_TRUE(is_worth_planning(tally({13, 13, 13, 20}), kThirtyTwoHeads));
}

TEST(Mix, EveryMixFitsTheGpu) {
  support::Random random(2);
  for (int trial = 0; trial < 3000; ++trial) {
    const auto draw = [&](int most) { return static_cast<int>(random.between(1, most)); };
    const Shape shape{3 + draw(141), draw(4), draw(1 << draw(6)), true, random.coin(), false};
    const Mix mix = mix_of(trial % kMixes, random_widths(random), draw(50), shape);
    if (std::isinf(mix.time)) continue;
    const Schedule& relay = mix.relay;
    ASSERT_LE(relay.blocks + mix.teams * shape.team_size, shape.blocks) << trial;
    ASSERT_EQ(mix.teams > 0, mix.rest.count > 0) << trial;
    ASSERT_GT(relay.producers, 0) << trial;
    ASSERT_GE((relay.blocks - relay.units * relay.sides) * kCosts.producers_in_block,
              relay.units * relay.producers)
        << trial;
    ASSERT_TRUE(shape.may_halve || relay.sides == 1) << trial;
  }
}

TEST(Mix, PackingGivesEveryChainToOneTeamThatHasRoom) {
  support::Random random(3);
  for (int trial = 0; trial < 300; ++trial) {
    const std::vector<int> widths = random_widths(random);
    const auto tracks = static_cast<int>(random.between(1, 20));
    const auto teams = static_cast<int>(random.between(1, 66));
    const int chains = static_cast<int>(widths.size()) * tracks;
    const int capacity =
        Packing::capacity_at(Packing::kCapacities - 1, tally(widths), tracks, teams);
    int next = 0;
    for (int team = 0; team < teams; ++team) {
      Packing packing(capacity, team, chains);
      for (int first = 0; first < chains; first += tracks)
        packing.add(first, tracks, widths[first / tracks]);
      ASSERT_LE(packing.teams(), teams) << trial;
      ASSERT_EQ(packing.first(), next) << trial;
      int load = 0;
      for (; next < packing.end(); ++next) load += widths[next / tracks];
      ASSERT_LE(load, capacity) << trial;
    }
    ASSERT_EQ(next, chains) << trial;
  }
}

}  // namespace
}  // namespace gdn::schedule
