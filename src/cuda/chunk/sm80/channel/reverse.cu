// Carries the state's gradient from a sequence's last chunk to its first, with channel gates.
// kernel.cuh has the notation and the warps' roles. For each chunk, with T = (I + beta C)^-1:
//
//   X  = T^T r (K- dS + P^T scale p dO)                dV = beta X
//   dS = diag(exp(c_last)) dS + Q+^T scale p dO - K+^T r dV
#include "cuda/backends.hpp"
#include "cuda/chunk/sm80/channel/backward.cuh"
#include "cuda/chunk/sm80/channel/preparer.cuh"
#include "cuda/chunk/sm80/channel/values.cuh"

namespace gdn::cuda::portable {
namespace {

struct Params : ChannelBackwardParams {
  Division division;
};

// One state warp's part in one task.
template <class Pipeline>
class ChannelReverse {
  using P = typename Pipeline::Operands;
  static constexpr int kTokens = Pipeline::kTokens;
  static constexpr int kAhead = -4 * kTokens;

 public:
  __device__ __forceinline__ ChannelReverse(const Params& params, const Pipeline& pipeline,
                                            const Task& task, int column)
      : params_(params),
        pipeline_(pipeline),
        p_(params.problem.forward),
        task_(task),
        column_(column),
        steps_(ceil_div(task.span.length, kTokens)),
        d_o_(params.inputs.values, task.span,
             task.source == Assignment::kIdentity ? 0 : task.span.length, task.head, value()) {}

  __device__ __forceinline__ void run() {
    const BackwardProblem& b = params_.problem;
    state_.start(p_, params_.division, b.d_final_state, task_, column_);
    d_o_.load(first_token(0), kAhead);
#pragma unroll 1
    for (int step = 0; step < steps_;) {
      const int index = first_token(step) / kSegment, segment = task_.first_segment + index;
      StoredFrag<P>* x = nullptr;
      if (task_.has_outputs()) {
        state_.save(params_.d_states, segment, task_, column_);
        x = fragments_of<P>(params_.d_residuals, {segment, task_.head, value()});
      }
#pragma unroll 1
      for (; step < steps_ - index * kSegmentFrags; ++step) retreat(step, x);
    }
    if (!task_.has_outputs()) return state_.store_image(params_.division, task_, column_);
    if (task_.target == Assignment::kFinalState && b.d_initial_state.present())
      state_.store(p_, b.d_initial_state, task_.sequence, task_, column_);
  }

 private:
  __device__ __forceinline__ int value() const { return task_.first_value + column_; }
  __device__ __forceinline__ int first_token(int step) const {
    return (steps_ - 1 - step) * kTokens;
  }

  // Z is dS^T here. `x_out` is the warp's row of the segment's X^T, or null for a task without
  // outputs.
  __device__ __forceinline__ void retreat(int step, StoredFrag<P>* x_out) {
    const auto& chunk = pipeline_.acquire(step);
    auto& state = state_.rows[0];

    // Z K-^T
    Frag16 d_update{};
    state.for_each_frag(p_.key_dim, [&](Frag16& z, int key) {
      multiply_add(d_update, to_left<P>(z), chunk.write.right_transposed(0, key));
    });

    // dO^T scale p P, and Z = Z diag(exp(c_last)) + dO^T scale p Q+
    const auto factors = Pipeline::template factors<BetaSide::kRows>(p_, chunk);
    const Left<P> d_o = to_left<P>(d_o_.take() * factors.query);
    multiply_add(d_update, d_o, factors.p);
    state.for_each_frag(p_.key_dim, [&](Frag16& z, int key) {
      z = scaled_columns(z, chunk.decay + key);
      multiply_add(z, d_o, chunk.query.right(0, key));
    });

    // X^T, and Z -= dV^T r K+
    const Frag16 x = multiply(to_left<P>(d_update * factors.key_norm), factors.t);
    const Frag16 d_v = x * factors.beta;
    const Left<P> erased = to_left<P>(scaled(d_v, -1.0F) * factors.key_norm);
    state.for_each_frag(
        p_.key_dim, [&](Frag16& z, int key) { multiply_add(z, erased, chunk.read.right(0, key)); });
    pipeline_.release(step, steps_);

    d_o_.load(first_token(step + 1), kAhead);
    if (x_out == nullptr) return;

    const uint32_t token = first_token(step);
    x_out[token % kSegment / kTokens].store(x);
    writer_.store(d_v, token);
    if (value() == 0) {
      SegmentNorms& norms =
          params_.norms[params_.entry(task_.first_segment + token / kSegment, task_.head)];
      norms[token % kSegment / kTokens][lane_id()] = factors.norm;
    }
  }

  const Params& params_;
  const Pipeline pipeline_;
  const RuleProblem& p_;
  const Task& task_;
  const int column_;
  const int steps_;
  ValueReader<P> d_o_;
  const ValueWriter<P> writer_{params_.d_v, task_, value(), p_.value_dim};
  typename Pipeline::State state_;
};

template <class Pipeline>
__global__ void __launch_bounds__(Pipeline::kThreads, 1)
    channel_reverse_kernel(const __grid_constant__ Params params) {
  const RuleProblem& p = params.problem.forward;
  const Pipeline pipeline(p, params.division);
  run_roles<BetaSide::kRows>(
      pipeline, p, params.division,
      [&](const Task& task, int warp) {
        Preparer<Pipeline, BetaSide::kRows>(pipeline, p, params.inputs, task, warp)
            .template run<true>();
      },
      [&](const Task& task, int column) {
        ChannelReverse<Pipeline>(params, pipeline, task, column).run();
      });
}

ScanTraits traits_of(const BackwardProblem& b) {
  return channel_traits(b.forward, true, b.d_initial_state.present());
}

}  // namespace

size_t channel_scan_bytes(const ChannelBackwardProblem& problem) {
  const RuleProblem& p = problem.backward.forward;
  return std::max(
      p.saved == nullptr ? workspace_bytes(ChannelRuleProblem{p, problem.gates}) : 0,
      ScanSchedule(p, traits_of(problem.backward), current_device(), true).workspace_bytes(p));
}

void start_reverse_scan(const ChannelBackwardParams& params, const Launch& launch) {
  const RuleProblem& p = params.problem.forward;
  const ScanSchedule schedule(p, traits_of(params.problem), launch.device, true);
  schedule.start(p, launch, [&](const Division& division, int64_t blocks) {
    with_channel_pipeline(params.split, p.key_dim, [&]<class Pipeline>(Pipeline*) {
      start<channel_reverse_kernel<Pipeline>>(
          {blocks, Pipeline::kThreads, sizeof(typename Pipeline::Shared)}, launch,
          Params{params, division});
    });
  });
}

}  // namespace gdn::cuda::portable
