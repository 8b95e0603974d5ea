// Chooses how a batch's scan is spread over the GPU. It runs on the host and, for lengths that only
// the device knows, there too. It knows no instruction set: a back end describes itself in `Costs`.
//
// A *unit* is the part of one head's state that a thread block carries. Units that read the same q
// and k form a *team*, and run side by side. A *chain* is one team's chunks of one sequence, and
// its *width* is their number plus kChainCost. There are three methods:
//
//   whole   each team runs whole chains, and each block forms T and P for itself
//   relay   each unit of each chain has one or two blocks, and the others form T and P for them
//   cuts    all chains are laid end to end, and cut into equal stretches
//
// The first two give the same bits.
#pragma once

#include <cstdint>
#include <string>

#include "core/problem.hpp"

namespace gdn::schedule {

inline constexpr int kChainCost = 5;        // moving a state in and out, in chunks
inline constexpr int kShortestStretch = 8;  // between two cuts, in chunks
inline constexpr float kMixDelay = 8.0F;    // of a relay that the device plans, in microseconds

enum class Method : int32_t { kWhole, kRelay, kCuts };

// In microseconds. A step is one unit of width.
struct Costs {
  float whole_step;
  float cuts_start;
  float cuts_step;  // with its share of the summaries
  float relay_start;
  float relay_step;
  float half_step;     // in a relay with two blocks to a unit
  float produce_step;  // of one of a relay's producers
  int producers_in_block;
  int most_producers;          // for one unit
  float crowded_step = 0;      // what each producer on a block adds to their produce_step
  float short_sequence = 0;    // a block's time for one unit in the recurrent kernel
  int most_units = INT32_MAX;  // in a relay
};

struct Shape {
  int blocks;  // that the GPU holds at once
  int team_size;
  int tracks;  // chains in a sequence
  bool may_relay;
  bool may_halve;
  bool may_cut;

  GDN_HOST_DEVICE int teams() const { return blocks < team_size ? 1 : blocks / team_size; }
};

struct Schedule {
  Method method = Method::kWhole;
  int units = 0;      // side by side
  int sides = 1;      // blocks for each unit
  int producers = 0;  // for each unit of a relay
  float time = 0;     // predicted
  int blocks = 0;     // of a relay, with its producers'
};

// Device code cannot call std::min and std::max.
template <class T>
GDN_HOST_DEVICE T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
GDN_HOST_DEVICE T larger(T a, T b) {
  return a < b ? b : a;
}

// On the device, an exact division would be a subroutine.
GDN_HOST_DEVICE inline float share_of(float time, int parts) {
#ifdef __CUDA_ARCH__
  return __fdividef(time, static_cast<float>(parts));
#else
  return time / static_cast<float>(parts);
#endif
}

// `load` is the sum of the busiest team's widths.
GDN_HOST_DEVICE inline float time_of_whole(int load, const Costs& costs) {
  return static_cast<float>(load) * costs.whole_step;
}

// `length` is the sum of all chains' widths.
GDN_HOST_DEVICE inline float time_of_cuts(int length, const Shape& shape, const Costs& costs) {
  const int stretch = larger(length / shape.teams(), kShortestStretch);
  return costs.cuts_start + static_cast<float>(stretch) * costs.cuts_step;
}

// Of whole sequences that have `sum` for the sum of their widths, and `widest` for the largest.
GDN_HOST_DEVICE inline int busiest_load(int sequences, int sum, int widest, const Shape& shape) {
  const int typical = sum / larger(sequences, 1);
  return larger(widest, ceil_div(sequences * shape.tracks, shape.teams()) * typical);
}

// A relay whose producers have `helpers` blocks. It takes forever if a unit is left with none.
GDN_HOST_DEVICE inline Schedule relay_on(int units, int sides, int helpers, int widest,
                                         const Costs& costs) {
  const int producers =
      units > costs.most_units
          ? 0
          : smaller(helpers * costs.producers_in_block / units, costs.most_producers);
  const auto crowd = static_cast<float>(ceil_div(producers * units, helpers));
  const float step = larger(sides == 1 ? costs.relay_step : costs.half_step,
                            share_of(costs.produce_step + crowd * costs.crowded_step, producers));
  return {.method = Method::kRelay,
          .units = units,
          .sides = sides,
          .producers = producers,
          .time = costs.relay_start + static_cast<float>(widest) * step,
          .blocks = sides * units + helpers};
}

GDN_HOST_DEVICE inline Schedule choose(int sequences, int sum, int widest, const Shape& shape,
                                       const Costs& costs) {
  const int chains = sequences * shape.tracks;
  const int teams = smaller(chains, shape.teams());
  Schedule best{.units = teams * shape.team_size,
                .time = time_of_whole(busiest_load(sequences, sum, widest, shape), costs)};
  const auto consider = [&](const Schedule& other) {
    best = other.time < best.time ? other : best;
  };
  if (shape.may_cut && chains > 0) {
    consider({.method = Method::kCuts,
              .units = shape.teams() * shape.team_size,
              .time = time_of_cuts(sum * shape.tracks, shape, costs)});
  }
  const int units = chains * shape.team_size;
  for (int sides = 1; shape.may_relay && units > 0 && sides <= (shape.may_halve ? 2 : 1); ++sides) {
    if (sides * units >= shape.blocks) break;
    consider(relay_on(units, sides, shape.blocks - sides * units, widest, costs));
  }
  return best;
}

// For a packed batch whose lengths only the device knows. `widest` is the width of a sequence with
// all the tokens. Each kernel that turns out to have no work costs a few microseconds, so the
// device gets only the choices that could gain more than that.
struct BlindSchedule {
  Schedule schedule;  // with cuts, the plan kernel has the last word
  bool may_mix;       // see mix.hpp
};

inline BlindSchedule choose_blindly(int sequences, int widest, const Shape& shape,
                                    const Costs& costs) {
  constexpr float kLeadOfCuts = 15.0F;  // in microseconds
  Shape uncut = shape;
  uncut.may_cut = false;
  const int sum = widest + (sequences - 1) * kChainCost;
  const Schedule all = choose(sequences, sum, widest, uncut, costs);
  const Schedule alone = choose(1, widest, widest, uncut, costs);
  const float worst = all.method == Method::kRelay ? all.time : time_of_whole(widest, costs);
  const bool may_mix = alone.method == Method::kRelay && alone.time + 2 * kMixDelay < worst;
  const Schedule cut = choose(1, widest, widest, shape, costs);
  if (cut.method == Method::kCuts && kLeadOfCuts + cut.time < alone.time)
    return {cut, alone.method == Method::kRelay};
  uncut.may_relay = !may_mix && shape.may_relay;
  return {choose(sequences, sum, widest, uncut, costs), may_mix};
}

// Whether a packed batch of unknown lengths should be divided, with its shortest sequences left to
// the recurrent kernel. Looking for them takes a few microseconds even if there are none. So moving
// states must be most of the work, and either take many rounds or keep a prompt from its relay.
inline bool is_worth_dividing(int sequences, int chunks, const Shape& shape) {
  constexpr int kManyRounds = 6;
  return sequences * kChainCost >= chunks &&
         (shape.may_relay || sequences * shape.tracks >= kManyRounds * shape.teams());
}

inline std::string describe(const Schedule& schedule) {
  const std::string blocks = " on " + std::to_string(schedule.units * schedule.sides) + " blocks";
  if (schedule.method == Method::kWhole) return "whole sequences" + blocks;
  if (schedule.method == Method::kCuts) return "cuts" + blocks;
  return "a relay" + blocks + ", with " + std::to_string(schedule.producers * schedule.units) +
         " producers";
}

}  // namespace gdn::schedule
