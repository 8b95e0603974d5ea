// Carries the state's gradient from a sequence's last chunk to its first. kernel.cuh has
// the notation and the warps' roles. For each chunk, with T = (I + beta C)^-1:
//
//   X  = T^T r (exp(c_last - c) K dS + P^T dO)                dV = beta X
//   dS = exp(c_last) dS + Q^T scale p exp(c) dO - K^T r exp(c) dV
#include "cuda/chunk/sm80/backward.cuh"
#include "cuda/chunk/sm80/scan/roles.cuh"

namespace gdn::cuda::portable {
namespace {

struct Params : BackwardParams {
  Division division;
};

// One warp's part in one task.
template <class P, int kKeyDim, int kRows>
class ReverseScan {
 public:
  using Pipeline = ChunkPipeline<P, kKeyDim, kRows, ScheduleStorage<kRows * kValueTile>>;

  __device__ __forceinline__ ReverseScan(const Params& params, const Task& task)
      : params_(params),
        p_(params.problem.forward),
        task_(task),
        steps_(ceil_div(task.span.length, kTokens)) {}

  __device__ __forceinline__ void carry(int column) const {
    if (!State::has_columns(p_, task_, column)) return Pipeline::idle_warp(steps_);
    const BackwardProblem& b = params_.problem;
    State state;
    state.start(p_, params_.division, b.d_final_state, task_, column);
    Pipeline::await_first_chunk();
    // A run of chunks ends at a segment's border, or at the watched token.
    for (int step = 0; step < steps_;) {
      const int token = first_token(step) + kTokens;
      const int segment = first_token(step) / kSegment;
      const int end =
          task_.watched < token ? max(task_.watched, segment * kSegment) : segment * kSegment;
      StoredFrag<P>* x = nullptr;
      if (task_.has_outputs()) {
        if (step == 0 || token % kSegment == 0)
          state.save(params_.d_states, task_.first_segment + segment, task_, column);
        x = fragments_of<P>(params_.d_residuals, {task_.first_segment + segment, task_.head,
                                                  task_.first_value + column});
      }
#pragma unroll 1
      for (; step < steps_ - end / kTokens; ++step) retreat(state, step, column, x);
      if (task_.watched != kNoToken && (end == 0 || end == task_.watched))
        state.watch(params_.division, task_, end == 0, Pipeline::extra().watched, column);
    }
    if (!task_.has_outputs()) return state.store_image(params_.division, task_, column);
    if (task_.target == Assignment::kFinalState && b.d_initial_state.present())
      state.store(p_, b.d_initial_state, task_.sequence, task_, column);
  }

  // One loader takes k and dO; the other takes q and the gates.
  __device__ __forceinline__ void load(bool takes_gates) const {
    const Span span = task_.span;
    const OperandRows keys(takes_gates ? params_.q : params_.k, span, p_.key_head_of(task_.head));
    const bool reads_d_o = task_.source != Assignment::kIdentity;
    const OperandRows d_o(params_.d_o, {span.batch, span.begin, reads_d_o ? span.length : 0},
                          task_.head);
    const GateReader gates(p_, span, task_.head);
    const auto load_gates = [&](int step) {
      return gates.load(p_, step < steps_ ? first_token(step) + lane_id() : span.length);
    };
    RawGates next = load_gates(0);
    const auto load_keys = [&](int step) {
      auto& in = Pipeline::inputs(step);
      load_tile(takes_gates ? in.q : in.k, keys, first_token(step), 0);
      if (!takes_gates) return;
      const float log2_decay = gates.log2_decay(p_, next);
      const float beta = gates.beta(p_, next);
      next = load_gates(step + 1);
      Pipeline::store_gates(in, log2_decay, beta);
    };
    const auto load_d_o = [&](int step) {
      load_tile(Pipeline::values(step), d_o, first_token(step), task_.first_value);
    };
    Pipeline::loader_warp(steps_, !takes_gates, load_keys, load_d_o, [&](int step) {
      if (P::kPlanes == 2 || !task_.has_outputs()) return;
      const View<4>& d_v = params_.d_v.view;
      const int token = first_token(step);
      const auto store = [&]<class Stored>(Stored) {
        Pipeline::values(step).copy_to(GlobalMatrix<Stored>(
            d_v, d_v.offset(span.batch, span.begin + token, task_.head, task_.first_value),
            span.length - token, p_.value_dim - task_.first_value));
      };
      params_.d_v.vectorizable ? store(__nv_bfloat16{}) : store(AnyLayout{});
    });
  }

  __device__ __forceinline__ void gram() const {
    const bool records = records_gates() && lane_id() < kTokens;
    Pipeline::prepare_warp(steps_, [&](int step) {
      const auto& in = Pipeline::inputs(step);
      auto& factors = Pipeline::factors(step);
      Pipeline::template form_lower<BetaSide::kRows>(p_, in, factors);
      if (!records) return;
      const uint32_t token = first_token(step) + lane_id();
      const float norm = true_norm(factors.key_norm[lane_id()]);
      SegmentGates<P>& gates = gates_at(token);
      gates.key_norm[token % kSegment] = norm;
      gates.gain[token % kSegment] = norm * in.beta[lane_id()];
    });
  }

  __device__ __forceinline__ void score() const {
    const bool has_outputs = task_.has_outputs();
    const bool records = records_gates();
    if (records) {
      const int end = ceil_div(task_.span.length, kSegment) * kSegment;
      for (int token = steps_ * kTokens + lane_id(); token < end; token += kWarpSize) {
        SegmentGates<P>& gates = gates_at(token);
        const int i = token % kSegment;
        gates.sum[i] = gates.gain[i] = gates.key_norm[i] = gates.query_norm[i] = 0;
      }
    }
    GateSum<P> to_segment_end = 0;
    float gain = 0;
    Pipeline::prepare_warp(steps_, [&](int step) {
      const auto& in = Pipeline::inputs(step);
      auto& factors = Pipeline::factors(step);
      Pipeline::form_p(p_, in, factors);
      Pipeline::form_decays(in, factors);
      if (!has_outputs) gain += Pipeline::gain_bound(p_, in);
      if (!records || lane_id() >= kTokens) return;
      const uint32_t token = first_token(step) + lane_id();
      SegmentGates<P>& gates = gates_at(token);
      to_segment_end += in.gate_sum[kTokens - 1];
      gates.sum[token % kSegment] = in.gate_sum[lane_id()] - to_segment_end;
      gates.query_norm[token % kSegment] = true_norm(factors.query_norm[lane_id()]);
      if (token % kSegment == 0) gates.total = to_segment_end;
      if (first_token(step) % kSegment == 0) to_segment_end = 0;
    });
    if (!has_outputs) report_gain(params_.division, task_, gain);
  }

 private:
  static constexpr int kTokens = Pipeline::kTokens;
  static constexpr int kTokenFrags = Pipeline::kTokenFrags;
  static constexpr int kKeyFrags = kKeyDim / kFragSide;
  using State = CarriedState<P, kKeyFrags, kRows>;
  using Frags = Frag16[kTokenFrags][kRows];

  __device__ __forceinline__ int first_token(int step) const {
    return (steps_ - 1 - step) * kTokens;
  }

  __device__ __forceinline__ SegmentGates<P>& gates_at(uint32_t token) const {
    return params_.template gates_of<P>(task_.first_segment + token / kSegment, task_.head);
  }

  // The first strip of each head fills SegmentGates.
  __device__ __forceinline__ bool records_gates() const {
    return task_.has_outputs() && task_.first_value == 0;
  }

  // norm_factors() gives a zero row 0, but that row's own gradient needs the true factor.
  __device__ __forceinline__ static float true_norm(float factor) {
    return factor == 0 ? rsqrtf(kNormEpsilon) : factor;
  }

  template <int kColumns>
  __device__ __forceinline__ static void load_tile(SwizzledTile<P, kTokens, kColumns>& tile,
                                                   const OperandRows& source, int token,
                                                   int first_column) {
    source.copy<P, kTokens, kColumns, kWarpSize>(
        token, first_column, lane_id(),
        [&](int plane, int row, int column) { return tile.at(plane, row, column); });
  }

  // Takes the state's gradient back through a chunk; Z is dS^T here. `x_out` is the warp's row of
  // the segment's X^T, or null for a task without outputs.
  __device__ __forceinline__ void retreat(State& state, int step, int column,
                                          StoredFrag<P>* x_out) const {
    const auto& in = Pipeline::inputs(step);
    auto& factors = Pipeline::factors(step);

    // Z K^T write
    Frags d_update = {};
    const AlongRows<float> decay(factors.decay, factors.decay);
#pragma unroll
    for (int key = 0; key < kKeyFrags; ++key) {
      Left<P> z[kRows];
      state.read(z, key, decay);
#pragma unroll
      for (int i = 0; i < kTokenFrags; ++i)
        multiply_add(d_update[i], z, in.k.right_transposed(i * kFragSide, key * kFragSide));
    }

    // Plus dO^T P; and Z += dO^T query Q
    Left<P> queried[kTokenFrags][kRows];
#pragma unroll
    for (int i = 0; i < kTokenFrags; ++i) {
      Left<P> d_o[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        d_update[i][r] = scaled_columns(d_update[i][r], factors.write + i * kFragSide);
        d_o[r] = Pipeline::values(step).left_transposed(i * kFragSide, column + r * kFragSide);
        queried[i][r] = to_left<P>(scaled_columns(to_frag(d_o[r]), factors.query + i * kFragSide));
      }
#pragma unroll
      for (int j = 0; j <= i; ++j) multiply_add(d_update[j], d_o, factors.p(i, j).right());
    }

    // X^T = (Z K^T write + dO^T P) r T
    Pipeline::await_t();
    Frags x = {};
#pragma unroll
    for (int i = 0; i < kTokenFrags; ++i) {
      state.add(queried[i], in.q, i * kFragSide);
      Left<P> normed[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        normed[r] = to_left<P>(scaled_columns(d_update[i][r], factors.key_norm + i * kFragSide));
#pragma unroll
      for (int j = 0; j <= i; ++j) multiply_add(x[j], normed, factors.t(i, j).right());
    }

    // Z -= dV^T read K
    Frags d_v;
    Left<P> erased[kTokenFrags][kRows];
#pragma unroll
    for (int i = 0; i < kTokenFrags * kRows; ++i) {
      const int j = i / kRows;
      const int r = i % kRows;
      d_v[j][r] = scaled_columns(x[j][r], in.beta + j * kFragSide);
      erased[j][r] =
          to_left<P>(scaled_columns(scaled(d_v[j][r], -1.0F), factors.read + j * kFragSide));
    }
    if (x_out != nullptr) store_outputs(x, d_v, step, column, x_out);
#pragma unroll
    for (int j = 0; j < kTokenFrags; ++j) state.add(erased[j], in.k, j * kFragSide);
    Pipeline::end_step();
  }

  __device__ __forceinline__ void store_outputs(const Frags& x, const Frags& d_v, int step,
                                                int column, StoredFrag<P>* x_out) const {
    const uint32_t token = first_token(step);
    const int value = task_.first_value + column;
#pragma unroll
    for (int i = 0; i < kTokenFrags * kRows; ++i) {
      const int j = i % kTokenFrags;
      const int r = i / kTokenFrags;
      if (r == 0 || value + r * kFragSide < p_.value_dim)
        x_out[r * kSegmentFrags + token % kSegment / kFragSide + j].store(x[j][r]);
    }
    if constexpr (P::kPlanes == 2) {
      params_.d_v.template with_rows<P>(
          task_.span, task_.head, p_.value_dim,
          [&](const auto& rows) { store_transposed(d_v[0], rows.from(token, value)); });
    } else if (params_.d_v.view.dtype == DType::kFloat16) {
      leave_outputs<__half>(Pipeline::values(step), d_v, column);
    } else {
      leave_outputs<__nv_bfloat16>(Pipeline::values(step), d_v, column);
    }
  }

  const Params& params_;
  const RuleProblem& p_;
  const Task& task_;
  const int steps_;
};

template <class Scan>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    reverse_scan_kernel(const __grid_constant__ Params params) {
  run_tasks<Scan, true>(params, params.problem.forward);
}

}  // namespace

void start_reverse_scan(const BackwardParams& params, const Division& division, int64_t blocks,
                        const Launch& launch) {
  const auto start_scan = [&]<class Scan>(Scan*) {
    start<reverse_scan_kernel<Scan>>(
        {blocks, kPipelineThreads, sizeof(typename Scan::Pipeline::Shared)}, launch,
        Params{params, division});
  };
  const RuleProblem& p = params.problem.forward;
  params.split ? with_scan<ReverseScan, Bf16x2>(p, division, start_scan)
               : with_scan<ReverseScan, BFloat16>(p, division, start_scan);
}

}  // namespace gdn::cuda::portable
