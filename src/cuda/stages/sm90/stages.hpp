// Stages with wgmma, for float32 tensors on compute capability 9.0.
#pragma once

#include "core/problem.hpp"
#include "cuda/runtime/launch_site.hpp"

namespace gdn::cuda::hopper {

// Each starts its kernel if it has one for this problem and device, and says whether it did.
bool try_stage(const ChunkStateProblem& problem, const Launch& launch);
bool try_stage(const ChunkOutputProblem& problem, const Launch& launch);

}  // namespace gdn::cuda::hopper
