#pragma once

#include "core/problem.hpp"

namespace gdn::cuda::portable {

struct ForwardParams {
  ForwardProblem problem;
  bool vectorizable;  // q, k, v and o have one dtype, and rows made of aligned 16-byte pieces
};

// One translation unit for each precision, so that they compile side by side.
void forward_bfloat16(const ForwardParams& params, const Launch& launch);
void forward_float16(const ForwardParams& params, const Launch& launch);
void forward_split(const ForwardParams& params, const Launch& launch);

}  // namespace gdn::cuda::portable
