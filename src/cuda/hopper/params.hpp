// What the host hands to the Hopper kernels.
#pragma once

#include "cuda/hopper/schedule.cuh"

namespace gdn::cuda::hopper {

inline constexpr int kStateBoxWidth = 32;  // float32 elements in a swizzled row

struct ForwardParams {
  Teams teams;
  Workspace* workspace;  // null if no sequence will be split
  bool aligned_inputs;   // TMA can read q, k and v
  bool aligned_state;    // and the initial state
  bool keys_inner;       // of the states' two axes, that of the keys is contiguous
  ForwardProblem problem;

  // The axes are (column, row in the box, head, token, batch). Rows and tokens have the same
  // stride, and the origin lies 64 tokens early. Starting the box at row 64 - n and token t + n
  // then reaches exactly the n tokens from t; TMA fills the rest with zeros, and stores skip it. So
  // a sequence's last chunk never touches the next sequence.
  CUtensorMap q, k, v, o;
  // The axes are (inner, outer, head, sequence). Four boxes hold a unit's state.
  CUtensorMap initial_state, final_state;
};

void start_plan(const ForwardParams& params, const Launch& launch);

// Defined for BFloat16 and Float16, each in its own translation unit.
template <class P>
void start_recurrence(const ForwardParams& params, const Launch& launch);

}  // namespace gdn::cuda::hopper
