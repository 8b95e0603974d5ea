#pragma once

#include "cuda/chunk/sm80/channel/backward.cuh"

namespace gdn::cuda::hopper {

bool suits_channel_sweep(const ChannelBackwardProblem& problem);
void start_channel_sweep(const portable::ChannelBackwardParams& params, const Launch& launch);

}  // namespace gdn::cuda::hopper
