#pragma once

#include "core/layer_problem.hpp"
#include "cuda/runtime/launch_site.hpp"

namespace gdn::cuda::portable {

// Runs any convolution, with one thread taking all the tokens of a sequence in turn. Without a y it
// only writes the states.
void run_short_sequences(const ConvProblem& p, const Launch& launch);

// Returns false, with nothing started, if its kernel lacks one of the call's options or layouts.
bool try_decoding_kernel(const ConvProblem& p, const Launch& launch);

}  // namespace gdn::cuda::portable
