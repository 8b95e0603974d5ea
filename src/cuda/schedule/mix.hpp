// Schedules a packed batch of uneven sequences without a cut. In a *mix*, the widest are relayed
// while the other blocks run the rest whole. cost_model.hpp has the other terms.
//
// Only the device knows the lengths, so the work comes in parts that a warp's lanes can share.
#pragma once

#include <cmath>

#include "cuda/primitives/divisor.hpp"
#include "cuda/schedule/cost_model.hpp"

namespace gdn::schedule {

// A sequence's *class* says whether it has over half of the widest one's width, over a quarter,
// over an eighth, or less. One without work is in none.
inline constexpr int kClasses = 4;

GDN_HOST_DEVICE inline int class_of(int width, int widest) {
  if (width == 0) return kClasses;
  return int{2 * width <= widest} + int{4 * width <= widest} + int{8 * width <= widest};
}

// Of some sequences' widths.
struct Tally {
  int count;
  int sum;
  int widest;
};

#ifdef __CUDACC__
// Adds up the lanes' tallies.
__device__ __forceinline__ Tally over_warp(const Tally& mine) {
  return {__reduce_add_sync(~0U, mine.count), __reduce_add_sync(~0U, mine.sum),
          __reduce_max_sync(~0U, mine.widest)};
}
#endif

struct Mix {
  Schedule relay;  // of the first classes, if its method says so
  Tally rest{};    // the sequences that run whole; wider ones are relayed
  int teams = 0;   // for the rest
  float time = 0;

  GDN_HOST_DEVICE bool relays() const { return relay.method == Method::kRelay; }
};

GDN_HOST_DEVICE inline Mix unmixed(const Tally& all, const Shape& shape, const Costs& costs) {
  return {.relay = {},
          .rest = all,
          .teams = shape.teams(),
          .time = time_of_whole(busiest_load(all.count, all.sum, all.widest, shape), costs)};
}

// A relay spends more of the blocks' time on a chunk, and so gains nothing unless the widest chain
// outlasts an even share by a good deal.
GDN_HOST_DEVICE inline bool is_worth_mixing(const Tally& all, const Shape& shape) {
  return shape.may_relay && 5 * int64_t{all.widest} * shape.blocks >
                                6 * int64_t{all.sum} * shape.tracks * shape.team_size;
}

// Each number of classes is tried with one and with two blocks to a unit, and with four numbers of
// producers' blocks.
inline constexpr int kMixesForClass = 8;
inline constexpr int kMixes = kClasses * kMixesForClass;

GDN_HOST_DEVICE inline int classes_in_mix(int index) { return index / kMixesForClass + 1; }

// `relayed` tallies that mix's classes, and `rest` the others. The recurrent kernel takes `shorts`
// more sequences on whichever blocks are free. A mix that does not fit takes forever.
GDN_HOST_DEVICE inline Mix mix_at(int index, const Tally& relayed, const Tally& rest, int shorts,
                                  const Shape& shape, const Costs& costs) {
  const int sides = 1 + index % 2;
  const int twelfths = 0x18100C09 >> 8 * (index / 2 % 4) & 0xFF;  // 9, 12, 16 or 24 for each unit
  const int sequence_units = shape.tracks * shape.team_size;
  const int units = smaller(relayed.count, shape.blocks) * smaller(sequence_units, shape.blocks);
  const int room = shape.blocks - sides * units - (rest.count > 0 ? shape.team_size : 0);
  if (units == 0 || room <= 0 || (sides == 2 && !shape.may_halve))
    return {.relay = {}, .time = INFINITY};

  const Schedule relay =
      relay_on(units, sides, smaller(ceil_div(units * twelfths, 12), room), relayed.widest, costs);
  Shape others = shape;
  others.blocks -= relay.blocks;
  const float beside =
      time_of_whole(busiest_load(rest.count, rest.sum, rest.widest, others), costs);
  const float block_time =
      relay.time * static_cast<float>(relay.blocks) +
      (time_of_whole(rest.sum, costs) + static_cast<float>(shorts) * costs.short_sequence) *
          static_cast<float>(sequence_units);
  return {relay, rest, rest.count > 0 ? others.teams() : 0,
          larger(beside, kMixDelay + larger(relay.time, share_of(block_time, shape.blocks)))};
}

// Equal stretches may be out by half the widest chain. Packing takes a tenth of a step for each
// sequence.
GDN_HOST_DEVICE inline bool is_worth_packing(const Tally& tally) {
  return tally.count <= 3 * tally.widest;
}

// Whether a mix or a packing could beat equal stretches of whole chains.
GDN_HOST_DEVICE inline bool is_worth_planning(const Tally& all, const Shape& shape) {
  const bool is_uneven = 15 * int64_t{all.widest} * all.count > 16 * int64_t{all.sum};
  return is_worth_mixing(all, shape) || (is_uneven && is_worth_packing(all));
}

// Gives chains to teams in their order, and to each team as many as fit in `capacity`. Unlike equal
// stretches, that never leaves two wide chains to one team while others have room.
class Packing {
 public:
  // Some capacity from the first of kCapacities to the last needs no more teams than there are.
  static constexpr int kCapacities = 32;
  GDN_HOST_DEVICE static int capacity_at(int index, const Tally& all, int tracks, int teams) {
    const int least =
        larger(all.widest, cuda::divide(all.sum * tracks + teams - 1, teams).quotient);
    return least + index * all.widest / (kCapacities - 1);
  }

  // It finds the chains of team `wanted`, out of `chains`.
  GDN_HOST_DEVICE Packing(int capacity, int wanted, int chains)
      : capacity_(capacity),
        room_(capacity),
        wanted_(wanted),
        first_(wanted == 0 ? 0 : chains),
        end_(chains) {}

  // One sequence's chains.
  GDN_HOST_DEVICE void add(int first_chain, int tracks, int width) {
    const int here = cuda::divide(room_, width).quotient;
    const int each = cuda::divide(capacity_, width).quotient;
    const int opened = here >= tracks ? 0 : cuda::divide(tracks - here + each - 1, each).quotient;
    const int ahead = wanted_ - teams_;
    if (ahead >= 0 && ahead < opened) first_ = first_chain + here + ahead * each;
    if (ahead >= -1 && ahead + 1 < opened) end_ = first_chain + here + (ahead + 1) * each;
    room_ = opened == 0 ? room_ - tracks * width
                        : capacity_ - (tracks - here - (opened - 1) * each) * width;
    teams_ += opened;
  }

  GDN_HOST_DEVICE int teams() const { return teams_; }
  GDN_HOST_DEVICE int first() const { return first_; }
  GDN_HOST_DEVICE int end() const { return end_; }

 private:
  int capacity_;
  int room_;  // in the last team
  int teams_ = 1;
  int wanted_;
  int first_;
  int end_;
};

}  // namespace gdn::schedule
