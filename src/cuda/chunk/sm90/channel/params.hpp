// What the host hands to the scan with channel gates.
#pragma once

#include "core/channel_problem.hpp"
#include "cuda/chunk/sm90/pass.hpp"
#include "cuda/chunk/sm90/tensor_maps.hpp"
#include "cuda/primitives/divisor.hpp"
#include "cuda/runtime/launch_site.hpp"
#include "cuda/schedule/cost_model.hpp"

namespace gdn::cuda::hopper::channel {

inline constexpr int kTokens = 32;  // in a chunk
inline constexpr int kChannels = 128;
inline constexpr int kUnitColumns = 128;
inline constexpr int kProducers = 2;  // in a block

// A relay's rings share so many places, each for one chunk's factors.
inline constexpr int kRingPlaces = 512;
inline constexpr int kDeepestRing = 32;
inline constexpr int kMostRings = 64;
inline constexpr int kFactorBytes = 29312;

struct alignas(128) RingFlags {
  int ready[kDeepestRing];  // one more than the position that each place holds
  int taken[2];             // each side has finished with so many positions
};

// The start of the workspace, which an earlier kernel zeroes. The rings' places follow it.
struct Counters {
  RingFlags rings[kMostRings];
  alignas(128) int tickets;  // drawn so far, for whole chains
};

// How a call is spread over the blocks; see plan.cuh.
struct Plan {
  int widest = 0;     // zero if the sequences count as equal, and their ranks are their numbers
  int sequences = 0;  // that have a rank
  int relayed = 0;    // the first so many of them
  int groups = 0;     // sequences that are relayed side by side
  int sides = 1;      // blocks that carry one unit
  int helpers = 0;    // blocks that form factors, for each group
  int depth = 0;      // of a ring
  uint32_t inverse_depth = 0;  // 2^32 / depth, rounded up

  // Makes it a relay of the first `count` sequences, if the cost model prefers one.
  GDN_HOST_DEVICE bool try_relay(int count, int sum, int width, const schedule::Shape& shape,
                                 const schedule::Costs& costs) {
    const schedule::Schedule relay = schedule::choose(count, sum, width, shape, costs);
    if (relay.method != schedule::Method::kRelay || relay.units > kMostRings) return false;
    // Where other sequences wait, blocks are not spent on a margin.
    constexpr int kFewProducers = 5;
    const int producers =
        count < sequences && relay.sides == 1 ? kFewProducers : costs.most_producers;
    relayed = groups = count;
    sides = relay.sides;
    helpers = schedule::smaller(divide(shape.blocks - relay.units * sides, count).quotient,
                                ceil_div(shape.tracks * producers, kProducers));
    depth = schedule::smaller(divide(kRingPlaces, relay.units).quotient, kDeepestRing);
    inverse_depth = UINT32_MAX / depth + 1;
    return true;
  }
};

// In the reverse scan, the problem's v and initial_state are the gradients of o and final_state,
// and its o and final_state are those of v and initial_state.
struct Params {
  RuleProblem problem;
  ChannelGates gates;
  Divisor units_in_sequence;
  Divisor units_in_head;
  Divisor siblings;  // value heads to a key head; or, if they are tiled, the key heads
  schedule::Shape shape;
  schedule::Costs costs;
  bool knows_lengths;  // all sequences are taken to have T tokens, and the host makes the plan
  Plan plan;
  Counters* counters;  // null without a workspace, or if every block has one whole chain
  bool zero_values;    // v is not read

  // Forward: what is saved, if anything. Reverse: the state's gradient after each segment, and X.
  Saved saved;
  float* norms;  // see scan.hpp

  CUtensorMap q, k, g, v, o;
};

// Each file of instances/ holds one.
template <Pass kPass>
void start_scan(const Params& params, const Launch& launch);

}  // namespace gdn::cuda::hopper::channel
