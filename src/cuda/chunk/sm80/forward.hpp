#pragma once

#include "core/saved_layout.hpp"
#include "cuda/chunk/sm80/schedule/schedule.hpp"

namespace gdn::cuda::portable {

struct ForwardParams {
  RuleProblem problem;
  bool vectorizable;   // q, k, v and o have one dtype, and rows made of aligned 16-byte pieces
  int output_columns;  // V, or zero if the call is only for what it saves
  Saved saved;
  Division division;
};

// 16-bit operands are exact only if q, k and v all have that type. Any other mix counts as float32.
inline DType operand_dtype(const RuleProblem& p) {
  return p.k.dtype == p.q.dtype && p.v.dtype == p.q.dtype ? p.q.dtype : DType::kFloat32;
}

// One translation unit for each precision, so that they compile side by side.
void forward_bfloat16(const ForwardParams& params, int64_t blocks, const Launch& launch);
void forward_float16(const ForwardParams& params, int64_t blocks, const Launch& launch);
void forward_float32(const ForwardParams& params, int64_t blocks, const Launch& launch);

}  // namespace gdn::cuda::portable
