// What the host hands to the Hopper kernels.
#pragma once

#include "cuda/hopper/schedule.cuh"

namespace gdn::cuda::hopper {

inline constexpr int kStateBoxWidth = 32;  // float32 elements in a swizzled row

inline constexpr int kPackedRows = 1 << 30;

struct ForwardParams {
  Teams teams;
  Workspace* workspace;  // null if no sequence will be split
  bool aligned_inputs;   // TMA can read q, k and v
  bool aligned_state;    // and the initial state
  bool keys_inner;       // of the states' two axes, that of the keys is contiguous
  ForwardProblem problem;

  // The axes are (column, token, head, -, batch), and T clips the last chunk.
  //
  // Packed sequences end where the map does not know. There the axes are (column, row, head, token,
  // rewind): kPackedRows rows and any number of tokens, both with the tokens' stride, and an axis
  // whose index kPackedRows goes back by that many tokens, modulo 2^64. A box at row
  // kPackedRows - n and token t + n then reaches exactly the n tokens from t; TMA fills the rest
  // with zeros, and stores skip it. The origin cannot simply be moved back instead, as TMA touches
  // it for boxes that are out of range.
  CUtensorMap q, k, v, o;
  // The axes are (inner, outer, head, sequence). Four boxes hold a unit's state.
  CUtensorMap initial_state, final_state;
};

void start_plan(const ForwardParams& params, const Launch& launch);

// Defined for BFloat16 and Float16, each in its own translation unit.
template <class P>
void start_recurrence(const ForwardParams& params, const Launch& launch);

}  // namespace gdn::cuda::hopper
