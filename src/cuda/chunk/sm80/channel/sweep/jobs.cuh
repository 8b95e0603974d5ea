// How the sweep's work is dealt to thread blocks, and the copies that fill a Stage.
#pragma once

#include "cuda/chunk/sm80/channel/sweep/layout.cuh"
#include "cuda/chunk/sm80/channel/sweep/ptx.cuh"

namespace gdn::cuda::portable::sweep {

// The tensors with a row for each token and head. The first two, and their gradients, go by Side.
enum Tensor { kGates = kSides, kGradient, kTensors = 2 * kGradient };

struct Params {
  explicit Params(const ChannelBackwardParams& given);

  ChannelBackwardParams backward;
  View<4> views[kTensors];
  int row_bytes[kTensors] = {};
  int tasks;  // segments times key heads; some do not exist
  int siblings;

  // A block's jobs are numbered from zero. A key head's value heads follow each other.
  __device__ __forceinline__ int task_of(int number) const {
    return blockIdx.x + number / siblings * gridDim.x;
  }

  // No tokens if the job does not exist.
  __device__ __forceinline__ Span span_of_job(int number) const {
    const RuleProblem& p = backward.problem.forward;
    return task_of(number) < tasks ? span_of_segment(p, task_of(number) / p.key_heads) : Span{};
  }
};

// One segment of one value head.
struct Job {
  char* rows[kTensors];  // of its first token
  const char *state, *d_state, *x, *e;
  Span span;
  int head;
  int64_t entry;
  bool adds;  // an earlier sibling has stored its part of dQ and dK

  __device__ __forceinline__ void set(const Params& params, int number, const Span& tokens) {
    const ChannelBackwardParams& b = params.backward;
    const RuleProblem& p = b.problem.forward;
    const int segment = params.task_of(number) / p.key_heads;
    const int key_head = params.task_of(number) % p.key_heads;
    const int value_head = p.value_head_of(key_head, number % params.siblings);
#pragma unroll 1
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      const View<4>& view = params.views[tensor];
      const int own_head = tensor % kGradient == kGates ? value_head : key_head;
      rows[tensor] = element_address(view, view.offset(tokens.batch, tokens.begin, own_head));
    }
    state = b.saved.states.row(segment, value_head, 0);
    d_state = b.d_states.row(segment, value_head, 0);
    x = b.d_residuals.row(segment, value_head, 0);
    e = b.saved.residuals.row(segment, value_head, 0);
    span = tokens;
    head = value_head;
    entry = b.entry(segment, value_head);
    adds = number % params.siblings > 0;
  }

  __device__ __forceinline__ int last_chunk() const {
    return static_cast<uint32_t>(span.length - 1) / kTokens;
  }
};

// In each of these a warp starts copying kFrags fragments of values, from `first` on.

// Of X^T or E^T. A saved quarter is one run.
template <int kFrags>
__device__ __forceinline__ void fetch_value_rows(ValueRows& target, const Params& params,
                                                 const char* matrix, int length, int chunk,
                                                 int first) {
  const int frags = params.backward.d_residuals.rows - first;
  const int tokens = length - chunk * kTokens;
  const char* source =
      matrix + (first * kSegmentFrags + chunk * kTokenFrags) * kFragmentBytes + lane_id() * 4;
  const uint32_t mine =
      shared_address(&target.piece[lane_id() % 4][first * kFragSide + lane_id() / 4]);
#pragma unroll
  for (int i = 0; i < kFrags * 2 * kRuns; ++i) {
    const int frag = i / (2 * kRuns), quarter = i % (2 * kRuns);
    copy_word_async(mine + (frag * kFragSide + quarter % 2 * 8) * 16 + quarter / 2 * 4,
                    source + (frag * kSegmentFrags * 4 + quarter) * kFragmentBytes / 4,
                    (frag < frags) & (quarter / 4 * kFragSide < tokens));
  }
}

template <int kFrags>
__device__ __forceinline__ void fetch_residuals(Stage& stage, const Params& params, const Job& job,
                                                int first) {
#pragma unroll 1
  for (int chunk = 0; chunk < job.last_chunk(); ++chunk)
    fetch_value_rows<kFrags>(stage.residuals[chunk], params, job.e, kSegment, chunk, first);
}

template <int kFrags>
__device__ __forceinline__ void fetch_chunk(Stage& stage, const Params& params, const Job& job,
                                            int chunk, int first) {
  uint32_t lane = lane_id();
  pin(lane);  // or the addresses made from it take registers for the whole kernel
  OperandRows(params.backward.d_o, job.span, job.head)
      .copy<BFloat16, kTokens, kFrags * kFragSide, kWarpSize>(
          chunk * kTokens, first * kFragSide, lane % kWarpSize, [&](int, int token, int column) {
            return &stage.chunk.d_o.piece[2 * first + column / kPiece][place_of(token)];
          });
  fetch_value_rows<kFrags>(stage.chunk.x, params, job.x, job.span.length, chunk, first);
  fetch_value_rows<kFrags>(stage.chunk.e, params, job.e, job.span.length, chunk, first);
}

}  // namespace gdn::cuda::portable::sweep
