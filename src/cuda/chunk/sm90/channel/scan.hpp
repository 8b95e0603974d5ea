// The reverse scan with channel gates, as the backward pass's host code sees it.
#pragma once

#include "core/channel_problem.hpp"
#include "core/saved_layout.hpp"
#include "cuda/runtime/launch_site.hpp"

namespace gdn::cuda::hopper::channel {

// The workspace of a scan in either direction. Without one, it runs whole sequences.
size_t scan_bytes(const RuleProblem& p);

bool suits_reverse(const ChannelBackwardProblem& problem, int device);

// Writes d_v and d_initial_state, and to `out` the state's gradient after each segment and X.
// `norms` gets r and then p for every 16 tokens of each segment and value head.
void start_reverse(const BackwardProblem& b, const ChannelGates& gates, const Saved& out,
                   float* norms, const Launch& launch);

}  // namespace gdn::cuda::hopper::channel
