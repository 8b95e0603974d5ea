// What the Hopper scan's steps take, for schedule/cost_model.hpp. Measured on an H100.
#pragma once

#include "cuda/schedule/cost_model.hpp"

namespace gdn::cuda::hopper {

inline constexpr schedule::Costs kCosts{.whole_step = 2.45F,
                                        .cuts_start = 60.0F,
                                        .cuts_step = 3.3F,
                                        .relay_start = 7.0F,
                                        .relay_step = 1.5F,
                                        .half_step = 1.02F,
                                        .produce_step = 2.7F,
                                        .producers_in_block = 4,
                                        .most_producers = 4,
                                        .crowded_step = 0.65F,
                                        .short_sequence = 6.0F};

// The passes of a training step store so much that a relay of more units loses to whole sequences.
inline constexpr schedule::Costs kTrainingCosts = [] {
  schedule::Costs costs = kCosts;
  costs.most_units = 48;
  return costs;
}();

// A packed sequence with fewer tokens is faster token by token than as a chunk.
inline constexpr int kFewestChunkedTokens = 9;

}  // namespace gdn::cuda::hopper
