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

#include <string>

#include "core/problem.hpp"

namespace gdn::schedule {

inline constexpr int kChainCost = 5;        // moving a state in and out, in chunks
inline constexpr int kShortestStretch = 8;  // between two cuts, in chunks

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
  int most_producers;  // for one unit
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

// `load` is the sum of the busiest team's widths.
GDN_HOST_DEVICE inline float time_of_whole(int load, const Costs& costs) {
  return static_cast<float>(load) * costs.whole_step;
}

// `length` is the sum of all chains' widths.
GDN_HOST_DEVICE inline float time_of_cuts(int length, const Shape& shape, const Costs& costs) {
  const int stretch = larger(length / shape.teams(), kShortestStretch);
  return costs.cuts_start + static_cast<float>(stretch) * costs.cuts_step;
}

// The sequences have `sum` for the sum of their widths, and `widest` for the largest.
GDN_HOST_DEVICE inline Schedule choose(int sequences, int sum, int widest, const Shape& shape,
                                       const Costs& costs) {
  const int chains = sequences * shape.tracks;
  const int teams = smaller(chains, shape.teams());
  const int typical = sum / larger(sequences, 1);
  const int load = larger(widest, ceil_div(chains, shape.teams()) * typical);
  Schedule best{.units = teams * shape.team_size, .time = time_of_whole(load, costs)};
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
    const int producers = smaller((shape.blocks - sides * units) * costs.producers_in_block / units,
                                  costs.most_producers);
    if (producers == 0) break;
    const float step = larger(sides == 1 ? costs.relay_step : costs.half_step,
                              costs.produce_step / static_cast<float>(producers));
    consider({Method::kRelay, units, sides, producers,
              costs.relay_start + static_cast<float>(widest) * step});
  }
  return best;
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
