// The backward pass is a row of kernels, which hand their results on through the workspace:
//
//   scan/forward.cuh            the states S and residuals E, unless the caller saved them
//   gradients/operand.cu        bfloat16 copies of q, k and dO, unless they are bfloat16
//   scan/reverse.cu             dS' at each segment's end, X, dV and the initial state's gradient
//   gradients/kernel.cu         dQ, dK and each token's terms of the gates' gradients
//   gradients/gate_sums.cu      the gates' gradients
//   rule/backward_epilogue.cu   the gradients of A_log and dt_bias, and zeros for padding tokens
//
// Products are in bfloat16 even for float16 inputs, because gradients span more than its range.
#pragma once

#include "cuda/chunk/sm80/gradients/operand.cuh"
#include "cuda/chunk/sm80/schedule/schedule.hpp"
#include "cuda/chunk/sm80/transfer.cuh"
#include "cuda/rule/gate_gradients.cuh"
#include "cuda/rule/segments.cuh"

namespace gdn::cuda::portable {

inline constexpr int kSegmentFrags = kSegment / kFragSide;

// What the reverse scan knows of a segment's tokens, for one head. Zero past the sequence's end.
// Here c is the running sum of the gate in the segment, base 2.
template <class P>
struct alignas(16) SegmentGates {
  GateSum<P> sum[kSegment];    // c - c_last
  float gain[kSegment];        // beta r
  float key_norm[kSegment];    // r
  float query_norm[kSegment];  // p
  GateSum<P> total;            // c_last
};

// The gradient of token t's log decay is the sum of `through`, of `later` over tokens from t on, of
// `earlier` over tokens before t, and of a part of each pairs[w]: its sum over tokens before t if t
// is before block w, its sum from t on if t is after that block, and else pairs[w][t].
struct alignas(16) GateTerms {
  float later[kSegment];
  float earlier[kSegment];
  float pairs[kSegmentFrags][kSegment];
  float d_beta[kSegment];
  float through[kSegmentFrags];
};

struct BackwardParams {
  BackwardProblem problem;
  bool split;  // products are Bf16x2, not BFloat16
  Operand q, k, d_o;
  Output d_q, d_k, d_v;
  Saved saved;
  SegmentMatrices d_states;     // dS'^T, after the segment's last token
  SegmentMatrices d_residuals;  // X^T, up to the block of the sequence's last token
  // These three have an entry for each segment and value head.
  char* gates;
  GateTerms* gate_terms;
  ParameterTerms* parameter_terms;
  char* stash;  // stash_bytes()

  __device__ __forceinline__ int64_t entry(int segment, int head) const {
    return int64_t{segment} * problem.forward.value_heads + head;
  }

  template <class P>
  __device__ __forceinline__ SegmentGates<P>& gates_of(int segment, int head) const {
    return reinterpret_cast<SegmentGates<P>*>(gates)[entry(segment, head)];
  }
};

size_t stash_bytes(const RuleProblem& p);

// The first needs a sequence, and the other two a token as well.
void start_reverse_scan(const BackwardParams& params, const Division& division, int64_t blocks,
                        const Launch& launch);
void start_segment_gradients(const BackwardParams& params, const Launch& launch);
void start_gate_sums(const BackwardParams& params, const Launch& launch);

}  // namespace gdn::cuda::portable
