// The whole forward pass with channel gates in one kernel, by any schedule. kernel.cuh has the
// notation and the warps' roles. For each chunk, with T = (I + C beta)^-1:
//
//   E = T (V - r K+ S)                U = beta r E
//   O = scale p (Q+ S + P U)
//   S = diag(exp(c_last)) S + K-^T U
#include "cuda/backends.hpp"
#include "cuda/chunk/sm80/channel/preparer.cuh"
#include "cuda/chunk/sm80/channel/values.cuh"
#include "cuda/chunk/sm80/schedule/runs.cuh"
#include "cuda/rule/padding.cuh"

namespace gdn::cuda::portable {
namespace {

struct Params {
  RuleProblem problem;
  ScanInputs inputs;
  Output o;
  Saved saved;
  Division division;
};

// One state warp's part in one task.
template <class Pipeline>
class ChannelForward {
  using P = typename Pipeline::Operands;
  using Residuals = StoredFrag<SavedPrecision<P>>;
  static constexpr int kTokens = Pipeline::kTokens;
  static constexpr int kAhead = 4 * kTokens;

 public:
  __device__ __forceinline__ ChannelForward(const Params& params, const Pipeline& pipeline,
                                            const Task& task, int column)
      : params_(params),
        pipeline_(pipeline),
        p_(params.problem),
        task_(task),
        column_(column),
        chunks_(ceil_div(task.span.length, kTokens)),
        values_(params.inputs.values, task.span,
                task.source == Assignment::kIdentity ? 0 : task.span.length, task.head, value()) {}

  __device__ __forceinline__ void run() {
    state_.start(p_, params_.division, p_.initial_state, task_, column_);
    values_.load(0, kAhead);
    if (task_.has_outputs()) return run_with_outputs();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) advance<false>(chunk, nullptr);
    state_.store_image(params_.division, task_, column_);
  }

 private:
  __device__ __forceinline__ int value() const { return task_.first_value + column_; }

  __device__ __forceinline__ void run_with_outputs() {
    for (int chunk = 0;;) {
      const int token = chunk * kTokens;
      Residuals* residuals = nullptr;
      if (p_.saved != nullptr && chunk < chunks_) {
        const int segment = task_.first_segment + token / kSegment;
        state_.save(params_.saved.states, segment, task_, column_);
        residuals = fragments_of<SavedPrecision<P>>(params_.saved.residuals,
                                                    {segment, task_.head, value()});
      }
      const int end = end_of_run(p_, task_, token);
#pragma unroll 1
      for (; chunk * kTokens < end; ++chunk) advance<true>(chunk, residuals);
      store_after_run(state_, p_, task_, column_, token, end);
      if (chunk < chunks_) continue;
#pragma unroll 1
      for (; residuals != nullptr && chunk % (kChunk / kTokens) != 0; ++chunk)
        residuals[chunk % kSegmentChunks].store(Frag16{});
      return;
    }
  }

  // `residuals` is the warp's row of the segment's E^T, or null.
  template <bool kOutputs>
  __device__ __forceinline__ void advance(uint32_t step, Residuals* residuals) {
    const auto& chunk = pipeline_.acquire(step);
    auto& state = state_.rows[0];

    // Z K+^T and Z Q+^T
    Frag16 recalled{}, output{};
    state.for_each_frag(p_.key_dim, [&](Frag16& z, int key) {
      const Left<P> rounded = to_left<P>(z);
      multiply_add(recalled, rounded, chunk.read.right_transposed(0, key));
      if constexpr (kOutputs) multiply_add(output, rounded, chunk.query.right_transposed(0, key));
    });

    // E^T = (V^T - Z K+^T r) T^T
    const auto factors = Pipeline::template factors<BetaSide::kColumns>(p_, chunk);
    const Frag16 values = values_.take();
    const Frag16 missing =
        make_frag([&](int e) { return values.x[e] - recalled.x[e] * factors.key_norm[e]; });
    const Frag16 residual = multiply(to_left<P>(missing), factors.t);

    // O^T += U^T P^T and Z = Z diag(exp(c_last)) + U^T K-
    const Left<P> update = to_left<P>(residual * factors.beta * factors.key_norm);
    if constexpr (kOutputs) {
      multiply_add(output, update, factors.p);
      if (residuals != nullptr) residuals[step % kSegmentChunks].store(residual);
      writer_.store(output * factors.query, step * kTokens);
    }
    values_.load((step + 1) * kTokens, kAhead);
    state.for_each_frag(p_.key_dim, [&](Frag16& z, int key) {
      z = scaled_columns(z, chunk.decay + key);
      multiply_add(z, update, chunk.write.right(0, key));
    });
    pipeline_.release(step, chunks_);
  }

  static constexpr int kSegmentChunks = kSegment / kTokens;

  const Params& params_;
  const Pipeline pipeline_;
  const RuleProblem& p_;
  const Task& task_;
  const int column_;
  const int chunks_;
  ValueReader<P> values_;
  const ValueWriter<P> writer_{params_.o, task_, value(), p_.o.present() ? p_.value_dim : 0};
  typename Pipeline::State state_;
};

template <class Pipeline>
__global__ void __launch_bounds__(Pipeline::kThreads, 1)
    channel_forward_kernel(const __grid_constant__ Params params) {
  const RuleProblem& p = params.problem;
  const Pipeline pipeline(p, params.division);
  run_roles<BetaSide::kColumns>(
      pipeline, p, params.division,
      [&](const Task& task, int warp) {
        Preparer<Pipeline, BetaSide::kColumns> preparer(pipeline, p, params.inputs, task, warp);
        // Only the commonest kernel spends code on summaries without queries.
        if (Pipeline::kTeamsInvert && !task.has_outputs()) return preparer.template run<false>();
        preparer.template run<true>();
      },
      [&](const Task& task, int column) {
        ChannelForward<Pipeline>(params, pipeline, task, column).run();
      });
  const Phase phase = params.division.phase;
  if (warp_id() == 0 && (phase == Phase::kWhole || phase == Phase::kStretches))
    fill_uncomputed_outputs(p, blockIdx.x, gridDim.x);
}

ScanTraits traits_of(const RuleProblem& p) {
  return channel_traits(p, false, p.final_state.present());
}

}  // namespace

std::string describe(const ChannelRuleProblem& problem, int device) {
  return ScanSchedule(problem.rule, traits_of(problem.rule), device, true).description();
}

size_t workspace_bytes(const ChannelRuleProblem& problem) {
  const RuleProblem& p = problem.rule;
  return ScanSchedule(p, traits_of(p), current_device(), true).workspace_bytes(p);
}

void run(const ChannelRuleProblem& problem, const Launch& launch) {
  const RuleProblem& p = problem.rule;
  const DType dtype = operand_dtype(p);
  Params params{p,
                ScanInputs(p, problem.gates, p.v),
                {p.o, !p.o.present() || is_vectorizable(p.o, dtype, p.value_dim)},
                p.saved != nullptr ? saved_matrices(p) : Saved{},
                {}};
  const ScanSchedule schedule(p, traits_of(p), launch.device, launch.workspace != nullptr);
  schedule.start(p, launch, [&](const Division& division, int64_t blocks) {
    params.division = division;
    with_channel_pipeline(dtype == DType::kFloat32, p.key_dim, [&]<class Pipeline>(Pipeline*) {
      start<channel_forward_kernel<Pipeline>>(
          {blocks, Pipeline::kThreads, sizeof(typename Pipeline::Shared)}, launch, params);
    });
  });
}

}  // namespace gdn::cuda::portable
