// The rule token by token. A block keeps some value columns of one sequence's head in registers, so
// the state is read once and written once. With D the decays of a token, both products take the
// state from before it:
//
//   u = beta (v - D S^T k)        o = scale (D S^T q + (k . q) u)        S = S D + k u^T
//
// The warps work in rounds. Each puts the inputs of one step in shared memory; they meet; then each
// runs all those steps on its own columns. Blocks past the last sequence zero the padding tokens.
#include <algorithm>

#include "cuda/backends.hpp"
#include "cuda/common/divisor.hpp"
#include "cuda/common/launch.hpp"
#include "cuda/common/padding.cuh"
#include "cuda/portable/recurrent_steps.cuh"
#include "cuda/portable/recurrent_tile.cuh"

namespace gdn::cuda::portable {
namespace {

constexpr int kMaxWarps = 4;
constexpr int kMaxThreads = kMaxWarps * kWarpSize;
constexpr int kMaxPaddingBlocks = 128;

struct Params {
  Divisor tiles;      // blocks for each head
  Divisor heads;      // value heads
  Divisor key_heads;  // gives the key head: as the remainder if heads are tiled, else the quotient
  int key_shift;      // log2 of the key lanes
  int warps;
  int usual_length;  // of every sequence, if they are all alike
  int padding_blocks;
  RecurrentProblem problem;  // the strides of its states and of its tokens' inputs count bytes

  GDN_HOST_DEVICE int warp_columns() const { return kWarpRun >> key_shift; }
};

template <bool kGeneral>
struct Shared {
  StepInputs<kGeneral> steps[kMaxWarps];
  // Where a tree's branches start. The slot that this came from may hold a draft's state by then.
  uint4 initial_state[kGeneral ? kTileKeys * kMaxThreads : 1];
};

__device__ __forceinline__ Unit unit_of(const Params& params) {
  const ForwardProblem& p = params.problem.rule;
  const auto [sequence_head, tile] = params.tiles.divide(blockIdx.x);
  const auto [sequence, head] = params.heads.divide(sequence_head);
  const auto [grouped, tiled] = params.key_heads.divide(head);
  const int columns = params.warps * params.warp_columns();
  return {sequence, head, p.tiled_heads ? tiled : grouped, tile * columns,
          min((tile + 1) * columns, p.value_dim)};
}

// No memory may be read or written before this.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// kGeneral adds trees, gk, gv, a beta for each value, and q, k and v with any strides.
template <Contiguous kAxis, bool kGeneral>
__global__ void __launch_bounds__(kMaxThreads, 4)
    recurrent_kernel(const __grid_constant__ Params params) {
  const RecurrentProblem& problem = params.problem;
  const ForwardProblem& p = problem.rule;
  Shared<kGeneral>& shared = shared_storage<Shared<kGeneral>>();
  const int warp = warp_id();
  const Unit unit = unit_of(params);
  if (unit.sequence >= p.sequences) {
    wait_for_previous_kernel();
    const int block = gridDim.x - 1 - blockIdx.x;
    return for_each_padding_token(
        p, block * params.warps + warp, params.padding_blocks * params.warps,
        [&](int token) { zero_token(p.o, 0, token, p.value_heads, p.value_dim); });
  }
  StateTile<kAxis> state(p, params.key_shift, unit.first_column + warp * params.warp_columns());
  wait_for_previous_kernel();

  const PendingIndex pending_begin(p.cu_seqlens, unit.sequence);
  const PendingIndex pending_end(p.cu_seqlens, unit.sequence + 1);
  const PendingIndex pending_write(p.slots.write, unit.sequence);
  const bool packed = p.cu_seqlens.present();
  Span span{packed ? 0 : unit.sequence, packed ? unit.sequence * params.usual_length : 0, p.tokens};
  PendingToken<kGeneral> token;
  int token_at = -1;
  if (!kGeneral && warp < params.usual_length && span.begin + warp < p.tokens) {
    token_at = span.begin + warp;
    token = {p, unit, span.batch, token_at};
  }
  const int read_slot = p.slots.read_slot(unit.sequence);
  const bool skipped = read_slot == kNoSlot;
  state.load(p.initial_state, read_slot, unit.head,
             !skipped && p.initial_state.present() && p.slots.reads_state(unit.sequence));

  if (packed) {
    span.begin = min(max(pending_begin.read(p.cu_seqlens.dtype), 0), p.tokens);
    span.length = min(max(pending_end.read(p.cu_seqlens.dtype), span.begin), p.tokens) - span.begin;
  }
  int write_slot = kNoSlot;
  if (p.final_state.present()) {
    write_slot = p.slots.write.present()
                     ? p.slots.checked(pending_write.read(p.slots.write.dtype), p.slots.final_rows)
                     : p.slots.write_slot(unit.sequence);
  }

  char* const first_output =
      element_address(p.o, p.o.offset(span.batch, span.begin, unit.head, state.own_value()));
  const auto emit = [&](int token, float value) {
    char* const address = first_output + token * (p.o.stride[1] * size_of(p.o.dtype));
    if (state.reports()) store_float(address, p.o.dtype, value);
  };
  if (skipped) {
#pragma unroll 1
    for (int token = 0; token < span.length; ++token) emit(token, 0);
    return;
  }

  Schedule<kGeneral> schedule(unit.sequence, span.length);
  for (bool first_round = true;; first_round = false) {
    Step own_step;
    const int steps = schedule.take(problem, params.warps, warp, own_step);
    if (warp < steps) {
      if (span.begin + own_step.token != token_at) {
        token = {p, unit, span.batch, span.begin + own_step.token};
      }
      token.stage(problem, unit, span, own_step, shared.steps[warp]);
    }
    token = {};
    token_at = -1;
    __syncthreads();
    if (first_round) {
      state.widen_loaded(p.initial_state.dtype);
      if (kGeneral && problem.parents.present()) {
        state.save(shared.initial_state + threadIdx.x, kMaxThreads);
      }
    }

#pragma unroll 1
    for (int i = 0; i < steps; ++i) {
      const StepInputs<kGeneral>& inputs = shared.steps[i];
      const Step step = inputs.step;
      if (kGeneral && step.restarts) state.restore(shared.initial_state + threadIdx.x, kMaxThreads);
      if (kGeneral && problem.gk.present()) state.scale_keys(inputs.key_decay);
      const int column = state.own_value() - unit.first_column;
      const float decay = inputs.decay[column];
      const float v = inputs.v[column];
      const float beta = inputs.beta[column] * inputs.k_factor;
      const float2 sums = state.project(inputs.k, inputs.q);
      const float u = beta * fmaf(-decay * inputs.k_factor, sums.x, v);
      if (!kGeneral || step.emits) {
        emit(step.token, inputs.q_factor * fmaf(inputs.k_dot_q, u, decay * sums.y));
      }
      if (step.advances) {
        state.update(inputs.decay + state.first_value() - unit.first_column, inputs.k, u);
      }
      if (inputs.checkpoint_slot != kNoSlot) {
        state.store(p.final_state, inputs.checkpoint_slot, unit.head);
      }
    }
    if (schedule.done()) break;
    __syncthreads();
  }
  if (write_slot != kNoSlot) state.store(p.final_state, write_slot, unit.head);
}

// Whether a tensor, if there is one, is made of whole aligned runs along `axis`.
bool has_runs(View<4> view, int axis, int length) {
  std::swap(view.stride[axis], view.stride[3]);
  return !view.present() ||
         (length % kRun == 0 && has_aligned_rows(view, kRun * size_of(view.dtype)));
}

bool needs_general_kernel(const RecurrentProblem& problem) {
  const ForwardProblem& p = problem.rule;
  return problem.parents.present() || problem.gk.present() || problem.gv.present() ||
         problem.value_beta.present() || !has_runs(p.q, 3, p.key_dim) ||
         !has_runs(p.k, 3, p.key_dim) || !has_runs(p.v, 3, p.value_dim);
}

Params params_of(const RecurrentProblem& problem) {
  Params params{};
  params.problem = problem;
  ForwardProblem& p = params.problem.rule;
  for (View<4>* view : {&p.q, &p.k, &p.v, &p.initial_state, &p.final_state, &params.problem.gk,
                        &params.problem.gv, &params.problem.value_beta}) {
    count_strides_in_bytes(*view);
  }
  count_strides_in_bytes(p.g);
  count_strides_in_bytes(p.beta);

  params.key_shift = 2;
  while (kTileKeys << params.key_shift < p.key_dim) ++params.key_shift;
  const int head_warps = ceil_div(p.value_dim, params.warp_columns());
  params.warps = std::min(kMaxWarps, head_warps);
  params.tiles = Divisor(ceil_div(head_warps, params.warps));
  params.heads = Divisor(p.value_heads);
  params.key_heads = Divisor(p.tiled_heads ? p.key_heads : p.value_heads / p.key_heads);
  params.usual_length = p.tokens;
  if (p.cu_seqlens.present()) {
    params.usual_length = ceil_div(p.tokens, std::max(p.sequences, 1));
    params.padding_blocks = std::clamp(p.tokens / params.warps, 1, kMaxPaddingBlocks);
  }
  return params;
}

template <Contiguous kAxis, bool kGeneral>
void start_kernel(const RecurrentProblem& problem, const Launch& launch) {
  const Params params = params_of(problem);
  const int64_t heads = int64_t{problem.rule.sequences} * problem.rule.value_heads;
  start<recurrent_kernel<kAxis, kGeneral>>({heads * params.tiles.value() + params.padding_blocks,
                                            params.warps * kWarpSize, sizeof(Shared<kGeneral>)},
                                           launch, params);
}

}  // namespace

void run(const RecurrentProblem& problem, const Launch& launch) {
  const ForwardProblem& p = problem.rule;
  const auto states_have_runs = [&](int axis, int length) {
    return has_runs(p.initial_state, axis, length) && has_runs(p.final_state, axis, length);
  };
  const bool general = needs_general_kernel(problem);
  if (states_have_runs(3, p.value_dim)) {
    general ? start_kernel<Contiguous::kValues, true>(problem, launch)
            : start_kernel<Contiguous::kValues, false>(problem, launch);
  } else if (states_have_runs(2, p.key_dim)) {
    general ? start_kernel<Contiguous::kKeys, true>(problem, launch)
            : start_kernel<Contiguous::kKeys, false>(problem, launch);
  } else {
    start_kernel<Contiguous::kNeither, true>(problem, launch);
  }
}

}  // namespace gdn::cuda::portable
