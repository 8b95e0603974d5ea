// Spreads a call over the blocks. Lengths may be known only here, and every block comes to the same
// plan by itself. A whole warp calls each function.
//
// Sequences that have work are ranked by their class of schedule/mix.hpp. The first classes are
// relayed for as long as their longest chain would outlast an even share of the remaining work.
// Blocks then draw the other chains by rank.
#pragma once

#include "cuda/chunk/sm90/channel/pipeline.cuh"
#include "cuda/schedule/mix.hpp"

namespace gdn::cuda::hopper::channel {

using schedule::class_of;
using schedule::kClasses;
using schedule::Tally;

// As in cost_model.hpp; zero for a sequence that has no work, or does not exist.
__device__ __forceinline__ int width_of(const RuleProblem& p, int sequence) {
  if (sequence >= p.sequences) return 0;
  const int length = span_of(p, sequence).length;
  const bool is_idle =
      p.slots.read_slot(sequence) == kNoSlot || (length == 0 && !p.final_state.present());
  return is_idle ? 0 : ceil_div(length, kChunk) + schedule::kChainCost;
}

// Of the sequences in one class. Beside a widest of zero, all are in the first.
__device__ __forceinline__ Tally tally(const RuleProblem& p, int wanted, int widest) {
  Tally mine{};
#pragma unroll 1
  for (int sequence = lane_id(); sequence < p.sequences; sequence += kWarpSize) {
    const int width = width_of(p, sequence);
    if (class_of(width, widest) == wanted)
      mine = {mine.count + 1, mine.sum + width, max(mine.widest, width)};
  }
  return schedule::over_warp(mine);
}

__device__ __forceinline__ Plan make_plan(const Params& params) {
  // A chain's step takes longer while all blocks load at once, so a narrow lead is not enough.
  constexpr float kLead = 1.2F;
  const schedule::Shape& shape = params.shape;
  const schedule::Costs& costs = params.costs;
  Plan plan{};
  Tally part{};
  int rest = 0;
#pragma unroll 1
  for (int index = -1; index < kClasses; ++index) {
    if (index != 0 || plan.sequences > 1) part = tally(params.problem, max(index, 0), plan.widest);
    if (index < 0) {
      plan.widest = part.widest;
      plan.sequences = part.count;
      rest = part.sum;
      if (!shape.may_relay || part.count == 0) break;
      continue;
    }
    if (part.count == 0) continue;
    if (static_cast<float>(part.widest) * shape.blocks <= kLead * rest * shape.tracks) break;
    if (index == 0) {
      if (!plan.try_relay(part.count, part.sum, part.widest, shape, costs)) break;
    } else {
      if (part.count * costs.relay_step > plan.groups * costs.whole_step) break;
      plan.relayed += part.count;
    }
    rest -= part.sum;
    if (rest == 0) break;
  }
  return plan;
}

// Finds the sequences of ranks that do not decrease.
class Ranking {
 public:
  __device__ __forceinline__ int sequence_at(const RuleProblem& p, int rank) {
    if (shared().plan.widest == 0) return rank;
#pragma unroll 1
    while (class_ < kClasses) {
      const bool is_member =
          class_of(width_of(p, first_ + lane_id()), shared().plan.widest) == class_;
      const unsigned members = __ballot_sync(kAllLanes, is_member);
      const int mine = passed_ + __popc(members & ((1U << lane_id()) - 1));
      if (const unsigned found = __ballot_sync(kAllLanes, is_member && mine == rank); found != 0)
        return first_ + __ffs(found) - 1;
      passed_ += __popc(members);
      first_ += kWarpSize;
      if (first_ >= p.sequences) {
        first_ = 0;
        ++class_;
      }
    }
    return 0;  // the offsets have changed under the call
  }

 private:
  int class_ = 0;
  int first_ = 0;   // of the 32 sequences that are looked at next
  int passed_ = 0;  // the ranks before them
};

}  // namespace gdn::cuda::hopper::channel
