// The forward scan with mma.sync. kernel.cuh has the notation and the warps' roles. For each chunk,
// with T = (I + C beta)^-1:
//
//   E = T (V - r exp(c) K S)                U = beta r E
//   O = scale p exp(c) Q S + P U
//   S = exp(c_last) S + K^T exp(c_last - c) U
//
// S and the residuals E are what a backward pass needs; see saved_layout.hpp. A task without
// outputs needs neither Q nor P.
#pragma once

#include "cuda/chunk/sm80/forward.hpp"
#include "cuda/chunk/sm80/scan/roles.cuh"
#include "cuda/chunk/sm80/schedule/runs.cuh"
#include "cuda/rule/padding.cuh"

namespace gdn::cuda::portable {

// One warp's part in one task.
template <class P, int kKeyDim, int kRows>
class Forward {
 public:
  using Pipeline = ChunkPipeline<P, kKeyDim, kRows, ScheduleStorage<kRows * kValueTile>>;

  __device__ __forceinline__ Forward(const ForwardParams& params, const Task& task)
      : params_(params),
        p_(params.problem),
        task_(task),
        chunks_(ceil_div(task.span.length, kTokens)) {}

  __device__ __forceinline__ void carry(int column) const {
    if (!State::has_columns(p_, task_, column)) return Pipeline::idle_warp(chunks_);
    State state;
    state.start(p_, params_.division, p_.initial_state, task_, column);
    Pipeline::await_first_chunk();
    if (task_.has_outputs()) return carry_with_outputs(state, column);
#pragma unroll 1
    for (int chunk = 0; chunk * kTokens < task_.span.length; ++chunk)
      advance<false>(state, chunk, column);
    state.store_image(params_.division, task_, column);
  }

  __device__ __forceinline__ void gram() const {
    Pipeline::prepare_warp(chunks_, [&](int chunk) {
      Pipeline::template form_lower<BetaSide::kColumns>(p_, Pipeline::inputs(chunk),
                                                        Pipeline::factors(chunk));
    });
  }

  __device__ __forceinline__ void score() const {
    const bool has_outputs = task_.has_outputs();
    float gain = 0;
    Pipeline::prepare_warp(chunks_, [&](int chunk) {
      const auto& in = Pipeline::inputs(chunk);
      if (has_outputs) {
        Pipeline::form_p(p_, in, Pipeline::factors(chunk));
      } else {
        gain += Pipeline::gain_bound(p_, in);
      }
      Pipeline::form_decays(in, Pipeline::factors(chunk));
    });
    if (!has_outputs) report_gain(params_.division, task_, gain);
  }

  __device__ __forceinline__ void load(bool takes_gates) const {
    if (params_.vectorizable) return load_as<Stored>(takes_gates);
    load_as<AnyLayout>(takes_gates);
  }

 private:
  using Element = typename P::Element;
  using Stored = std::conditional_t<P::kPlanes == 2, float, Element>;  // if vectorizable
  static constexpr int kTokens = Pipeline::kTokens;
  static constexpr int kTokenFrags = Pipeline::kTokenFrags;
  static constexpr int kKeyFrags = kKeyDim / kFragSide;
  using State = CarriedState<P, kKeyFrags, kRows>;
  using Frags = Frag16[kTokenFrags][kRows];
  using Operands = Left<P>[kTokenFrags][kRows];
  static_assert(kRows == 1 || std::is_same_v<P, BFloat16>);

  // Fills a tile from the front of `source`, with one warp.
  template <int kColumns, class Stored>
  __device__ __forceinline__ static void load_tile(SwizzledTile<P, kTokens, kColumns>& tile,
                                                   const GlobalMatrix<Stored>& source) {
    if constexpr (std::is_same_v<Stored, Element>) {
      tile.copy_from(source);
    } else {
      constexpr int kRowsAtOnce = std::is_same_v<Stored, float> ? kTokens : 8;
      if constexpr (std::is_same_v<Stored, float>) {
        source.from(2 * kTokens).template prefetch<kTokens, kColumns, kWarpSize>();
      }
#pragma unroll 1
      for (int piece = 0; piece < kTokens / kRowsAtOnce * (kColumns / 64); ++piece) {
        const int row = piece / (kColumns / 64) * kRowsAtOnce;
        const int column = piece % (kColumns / 64) * 64;
        TileInFlight<Stored, kRowsAtOnce, 64, kWarpSize> rows;
        rows.load(source.from(row), column);
        rows.store(source, tile, row, column);
      }
    }
  }

  // One loader takes k and v; the other takes q and the gates.
  template <class Stored>
  __device__ __forceinline__ void load_as(bool takes_gates) const {
    const Span span = task_.span;
    const auto rows_of = [&](const View<4>& view, int head, int columns) {
      return GlobalMatrix<Stored>(view, view.offset(span.batch, span.begin, head), span.length,
                                  columns);
    };
    const bool needs_keys = !takes_gates || task_.has_outputs();
    const int value_dim = task_.source == Assignment::kIdentity ? 0 : p_.value_dim;
    auto keys = rows_of(takes_gates ? p_.q : p_.k, p_.key_head_of(task_.head), p_.key_dim);
    auto values = rows_of(p_.v, task_.head, value_dim).from(0, task_.first_value);
    auto outputs = rows_of(p_.o, task_.head, task_.has_outputs() ? params_.output_columns : 0)
                       .from(0, task_.first_value);
    const GateReader gates(p_, span, task_.head);
    RawGates next = gates.load(p_, lane_id());
    const auto load_keys = [&](int chunk) {
      auto& in = Pipeline::inputs(chunk);
      if (needs_keys) load_tile(takes_gates ? in.q : in.k, keys);
      keys = keys.from(kTokens);
      if (!takes_gates) return;
      const float log2_decay = gates.log2_decay(p_, next);
      const float beta = gates.beta(p_, next);
      next = gates.load(p_, (chunk + 1) * kTokens + lane_id());
      Pipeline::store_gates(in, log2_decay, beta);
    };
    const auto load_values = [&](int chunk) {
      load_tile(Pipeline::values(chunk), values);
      values = values.from(kTokens);
    };
    Pipeline::loader_warp(chunks_, !takes_gates, load_keys, load_values, [&](int chunk) {
      if constexpr (P::kPlanes == 1) {
        if (outputs.holds(0, 0)) Pipeline::values(chunk).copy_to(outputs);
        outputs = outputs.from(kTokens);
      }
    });
  }

  __device__ __forceinline__ void carry_with_outputs(State& state, int column) const {
    const bool saves = p_.saved != nullptr;
    for (int chunk = 0;;) {
      const int token = chunk * kTokens;
      const int segment = task_.first_segment + token / kSegment;
      if (saves && token % kSegment == 0 && chunk < chunks_)
        state.save(params_.saved.states, segment, task_, column);
      const int end = end_of_run(p_, task_, token);
#pragma unroll 1
      for (; chunk * kTokens < end; ++chunk) advance<true>(state, chunk, column);

      const bool is_last = chunk == chunks_;
      if (task_.watched != kNoToken && (is_last || end == task_.watched))
        state.watch(params_.division, task_, is_last, Pipeline::extra().watched, column);
      store_after_run(state, p_, task_, column, token, end);
      if (!is_last) continue;
#pragma unroll 1
      for (int past = chunk * kTokens; saves && past % kChunk != 0; past += kFragSide)
        save_residuals<1>({}, past, column);
      return;
    }
  }

  // Those of the task's tokens from `token` on.
  template <int N>
  __device__ __forceinline__ void save_residuals(const Frag16 (&frags)[N][kRows], uint32_t token,
                                                 int column) const {
    const int value = task_.first_value + column;
    const int segment = task_.first_segment + token / kSegment;
    auto* target =
        fragments_of<SavedPrecision<P>>(params_.saved.residuals, {segment, task_.head, value}) +
        token % kSegment / kFragSide;
#pragma unroll
    for (int r = 0; r < kRows; ++r, target += kSegment / kFragSide) {
      if (r > 0 && value + r * kFragSide >= p_.value_dim) break;
#pragma unroll
      for (int j = 0; j < N; ++j) target[j].store(frags[j][r]);
    }
  }

  // The lane_sizes() of a state. The chunk reuses the rounded fragments, if registers hold them.
  __device__ __forceinline__ static __half2 rounded_sizes(const Frag16 (&z)[kKeyFrags]) {
    if constexpr (kKeyDim <= 128) {
      Left<P> rounded[kKeyFrags];
#pragma unroll
      for (int key = 0; key < kKeyFrags; ++key) rounded[key] = to_left<P>(z[key]);
      return lane_sizes<kKeyFrags>(rounded);
    } else {
      float largest[2] = {};
#pragma unroll
      for (int i = 0; i < 8 * kKeyFrags; ++i)
        largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(z[i / 8].x[i % 8]));
      return __floats2half2_rn(largest[0], largest[1]);
    }
  }

  // Takes the state through a chunk.
  template <bool kOutputs>
  __device__ __forceinline__ void advance(State& state, int chunk, int column) const {
    Left<P> values[kTokenFrags];
    ChunkShifts shifts;
    if constexpr (kNeedsShifts<P>) {
      const auto& factors = Pipeline::factors(chunk);
      const int p_shift = kOutputs ? factors.p_shift : 0;
      auto& row = state.rows[0];
#pragma unroll
      for (int j = 0; j < kTokenFrags; ++j)
        values[j] = Pipeline::values(chunk).left_transposed(j * kFragSide, column);
      const __half2 sizes = rounded_sizes(row.z);
      const bool is_ordinary =
          row.is_unshifted() & is_in_range(sizes, sizes) &
          is_ordinary_chunk(sizes, lane_sizes<kTokenFrags>(values), factors.largest_gain) &
          ((factors.key_exponent | p_shift) == 0);
      if (!__all_sync(kAllLanes, is_ordinary)) {
        row.fit_operand_range();
        shifts = {row.shift, row.exponents(), row_exponents(values), factors.key_exponent,
                  exponent_of(factors.largest_gain)};
        shifts.any |= p_shift != 0;
        return advance_with<kOutputs, true>(state, chunk, column, values, shifts);
      }
    }
    advance_with<kOutputs, false>(state, chunk, column, values, shifts);
  }

  // `values` are loaded already if P needs shifts.
  template <bool kOutputs, bool kShifted>
  __device__ __forceinline__ void advance_with(State& state, int chunk, int column,
                                               Left<P> (&values)[kTokenFrags],
                                               ChunkShifts shifts) const {
    const auto& in = Pipeline::inputs(chunk);
    auto& factors = Pipeline::factors(chunk);
    shifts.any &= kShifted;
    const auto reshift_all = [&](Frags& frags, const Exponents& from, const Exponents& to,
                                 int extra = 0) {
#pragma unroll
      for (auto& of_tokens : frags) multiply_rows(of_tokens, reshift(from, to, extra));
    };
    const AlongRows<float> decay = state.rows[0].decay_factor(factors.decay, shifts);

    // Z K^T and Z Q^T
    Frags recalled = {};
    Frags output = {};
#pragma unroll
    for (int key = 0; key < kKeyFrags; ++key) {
      Left<P> z[kRows];
      state.read(z, key, decay);
#pragma unroll
      for (int i = 0; i < kTokenFrags; ++i) {
        multiply_add(recalled[i], z, in.k.right_transposed(i * kFragSide, key * kFragSide));
        if constexpr (kOutputs)
          multiply_add(output[i], z, in.q.right_transposed(i * kFragSide, key * kFragSide));
      }
    }

    // E^T = (V^T - Z K^T read) T^T
    if constexpr (kShifted) {
      if (shifts.any) {
        shifts.align(values, reinterpret_cast<Frag16(&)[kTokenFrags]>(recalled));
        if (kOutputs) reshift_all(output, shifts.state, shifts.writes, -factors.p_shift);
      }
    }
    Operands missing;
#pragma unroll
    for (int j = 0; j < kTokenFrags; ++j) {
      const AlongColumns<float> read(factors.read + j * kFragSide);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const Frag16 v = to_frag(kNeedsShifts<P> ? values[j]
                                                 : Pipeline::values(chunk).left_transposed(
                                                       j * kFragSide, column + r * kFragSide));
        missing[j][r] =
            to_left<P>(make_frag([&](int e) { return v.x[e] - recalled[j][r].x[e] * read[e]; }));
      }
    }
    Pipeline::await_t();
    Frags residuals = {};
#pragma unroll
    for (int j = 0; j < kTokenFrags; ++j) {
#pragma unroll
      for (int i = j; i < kTokenFrags; ++i)
        multiply_add(residuals[i], missing[j], factors.t(i, j).right_transposed());
    }
    if constexpr (kOutputs) {
#pragma unroll
      for (int i = 0; i < kTokenFrags * kRows; ++i) {
        Frag16& frag = output[i / kRows][i % kRows];
        frag = scaled_columns(frag, factors.query + i / kRows * kFragSide);
      }
      if (p_.saved != nullptr) {
        Frags unscaled;
        memcpy(unscaled, residuals, sizeof(Frags));
        if (shifts.any) reshift_all(unscaled, shifts.residuals, unshifted());
        save_residuals(unscaled, chunk * kTokens, column);
      }
    }

    // O^T += U^T P^T and Z += U^T write K
    if (shifts.any) reshift_all(residuals, shifts.residuals, shifts.writes);
    Operands written;
#pragma unroll
    for (int j = 0; j < kTokenFrags; ++j) {
      Left<P> u[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const Frag16 update = scaled_columns(residuals[j][r], factors.gain + j * kFragSide);
        u[r] = to_left<P>(update);
        written[j][r] = to_left<P>(scaled_columns(update, factors.write + j * kFragSide));
      }
#pragma unroll
      for (int i = j; kOutputs && i < kTokenFrags; ++i)
        multiply_add(output[i], u, factors.p(i, j).right_transposed());
    }
#pragma unroll
    for (int j = 0; j < kTokenFrags; ++j) {
      state.add(written[j], in.k, j * kFragSide);
      if (kOutputs && j == 0) {
        if (shifts.any) reshift_all(output, shifts.writes, unshifted(), factors.p_shift);
        store_output(output, chunk, column);
      }
    }
    Pipeline::end_step();
  }

  __device__ __forceinline__ void store_output(const Frags& output, int chunk, int column) const {
    if constexpr (P::kPlanes == 1) {
      leave_outputs<Element>(Pipeline::values(chunk), output, column);
    } else {
      Output{p_.o, params_.vectorizable}.with_rows<P>(
          task_.span, task_.head, params_.output_columns, [&](const auto& rows) {
            store_transposed(output[0], rows.from(chunk * kTokens, task_.first_value + column));
          });
    }
  }

  const ForwardParams& params_;
  const RuleProblem& p_;
  const Task& task_;
  const int chunks_;
};

template <class Scan>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  run_tasks<Scan, false>(params, params.problem);
  const Phase phase = params.division.phase;
  if (warp_id() == kScoreWarp && (phase == Phase::kWhole || phase == Phase::kStretches))
    fill_uncomputed_outputs(params.problem, blockIdx.x, gridDim.x);
}

template <class P>
void start_forward(const ForwardParams& params, int64_t blocks, const Launch& launch) {
  with_scan<Forward, P>(params.problem, params.division, [&]<class Scan>(Scan*) {
    start<forward_kernel<Scan>>({blocks, kPipelineThreads, sizeof(typename Scan::Pipeline::Shared)},
                                launch, params);
  });
}

}  // namespace gdn::cuda::portable
