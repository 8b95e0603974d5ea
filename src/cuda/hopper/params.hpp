// What the host hands to the Hopper kernels.
#pragma once

#include "cuda/hopper/schedule.cuh"

namespace gdn::cuda::hopper {

struct PlanParams {
  ForwardProblem problem;
  Teams teams;
  Workspace* workspace;  // null if no sequence will be split
  bool aligned_inputs;   // TMA can read q, k and v
};

// The maps have the axes (column, row in the box, head, token, batch). Rows and tokens have the
// same stride, and the origin lies 64 tokens early. Starting the box at row 64 - n and token t + n
// then reaches exactly the n tokens from t; TMA fills the rest with zeros, and stores skip it. So
// a sequence's last chunk never touches the next sequence.
struct ForwardParams : PlanParams {
  CUtensorMap q, k, v, o;
};

void start_plan(const PlanParams& params, const Launch& launch);

// Defined for BFloat16 and Float16, each in its own translation unit.
template <class P>
void start_recurrence(const ForwardParams& params, const Launch& launch);

}  // namespace gdn::cuda::hopper
