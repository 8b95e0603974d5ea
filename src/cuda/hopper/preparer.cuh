// The warpgroups that load chunks and form T and P; see pipeline.cuh. Warp w has block row w.
//
// How soon T is ready limits the whole pipeline, so each row has its own straight-line code.
#pragma once

#include "cuda/common/inverse.cuh"
#include "cuda/hopper/copier.cuh"
#include "cuda/hopper/gate_warp.cuh"

namespace gdn::cuda::hopper {

// One block row of G, times a factor for each row.
//
// Left of the diagonal, G_ij = exp(c_i - e) exp(e - c_j), where e is c at the end of j's block.
// Neither part exceeds one, and a block then needs two exponentials in each lane instead of eight.
class DecayRow {
 public:
  __device__ __forceinline__ DecayRow(const Stage& stage, int row)
      : stage_(stage), gate_sum_(stage.gate_sum + row * kBlock) {}

  // factor exp(c)
  __device__ __forceinline__ AlongRows<float> from_start(const AlongRows<float>& factor) const {
    return {factor.at[0] * fast_exp2(gate_sum_.at[0]), factor.at[1] * fast_exp2(gate_sum_.at[1])};
  }

  // `columns` is to_block_end, or that times a factor for each column.
  __device__ __forceinline__ Block left_of_diagonal(const Block& block, int j,
                                                    const AlongRows<float>& factor,
                                                    const float* columns) const {
    const float end = stage_.gate_sum[(j + 1) * kBlock - 1];
    const AlongRows<float> later(fast_exp2(gate_sum_.at[0] - end),
                                 fast_exp2(gate_sum_.at[1] - end));
    return scaled_columns(scaled_rows(block, factor * later), columns + j * kBlock);
  }

  // Entries above the diagonal are left for the caller to drop.
  __device__ __forceinline__ Block on_diagonal(const Block& block, int j,
                                               const AlongRows<float>& factor) const {
    const AlongColumns<float> earlier(stage_.gate_sum + j * kBlock);
    return make_block(
        [&](int e) { return block.x[e] * factor[e] * fast_exp2(gate_sum_[e] - earlier[e]); });
  }

 private:
  const Stage& stage_;
  AlongRows<float> gate_sum_;
};

// Without kOutputs, no task has summaries or output chunks.
template <class P, int kKeyBlocks, bool kOutputs>
class Preparer {
  using Q = InversePrecision<P>;

 public:
  __device__ __forceinline__ Preparer(const ForwardParams& params, Stage* stages, GateWarp* gates,
                                      int which, int warp)
      : params_(params),
        p_(params.problem),
        stages_(stages),
        which_(which),
        warp_(warp),
        gates_(gates[which]),
        copier_(params, warp, own_barrier()) {}

  __device__ __forceinline__ void run(const Task& task) {
    if constexpr (kOutputs) {
      if (task.exchanges_states()) {
        step([&](Stage& stage) {
          copier_.exchange_states(stage, task);
          pass_on(stage);
        });
      }
      for (int index = task.first_summary; index < task.end_summary; ++index) {
        step([&](Stage& stage) {
          copier_.load_summary(stage, params_.workspace->summaries[index]);
          pass_on(stage);
        });
      }
    }
    if (warp_ == kGateWarp) gates_.begin(p_, task);
    for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) {
      if (warp_ == kGateWarp && is_mine() && chunk < task.first_chunk + 2) {
        gates_.fetch(p_, chunk, stages_[which_].scratch);
        gates_.park(p_, chunk, stages_[which_].scratch);
      }
      step([&](Stage& stage) { prepare(stage, task, chunk); });
    }
  }

  // Stores what is still in the stages.
  __device__ __forceinline__ void drain() {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) step([&](Stage& stage) { copier_.flush(stage); });
  }

 private:
  __device__ __forceinline__ bool is_mine() const { return cursor_.preparer() == which_; }

  // If the next step is this preparer's, calls function(stage) once the stage is free.
  template <class Function>
  __device__ __forceinline__ void step(Function function) {
    if (is_mine()) {
      Stage& stage = stages_[cursor_.index()];
      stage.done.wait(cursor_.parity() ^ 1);
      function(stage);
    }
    cursor_.advance();
  }

  // The arrivals of a step that has nothing to compute.
  __device__ __forceinline__ void pass_on(Stage& stage) const {
    if (warp_ == kGateWarp) stage.loaded.arrive();
    stage.t_ready.arrive();
    stage.p_ready.arrive();
  }

  __device__ __forceinline__ void prepare(Stage& stage, const Task& task, int chunk) const {
    copier_.load_keys(stage, task, chunk);
    if (warp_ == kGateWarp) {
      gates_.fill(stage);
      stage.loaded.arrive();
    }
    stage.loaded.wait(cursor_.parity());

    Block gram[kTileBlocks];
    hand_over();
    start_gram<P, kKeyBlocks>(gram, stage.k, stage.k);
    wgmma_commit();
    copier_.load_values(stage, task, chunk);
    const DecayRow decay(stage, warp_);
    finish<0>(gram);
    with_row(
        [&]<int kRow>(std::integral_constant<int, kRow>) { invert_row<kRow>(stage, gram, decay); });
    publish_to_async_units();
    stage.t_ready.arrive();

    // The warps with short rows use their spare time on this preparer's next chunk.
    if (warp_ == kGateWarp && chunk + 2 < task.end_chunk)
      gates_.park(p_, chunk + 2, stages_[which_].scratch);
    copier_.prefetch(task, chunk + 2);

    if (kOutputs && chunk >= task.first_output_chunk) {
      form_p(stage);
      publish_to_async_units();
    }
    stage.p_ready.arrive();
  }

  // Named barriers: one for each stage's inverse, then one for each preparer.
  __device__ __forceinline__ int inverse_barrier() const { return 1 + cursor_.index(); }
  __device__ __forceinline__ int own_barrier() const { return 1 + kStages + which_; }

  // Calls function(row), with this warp's block row as a compile-time constant.
  template <class Function>
  __device__ __forceinline__ void with_row(Function function) const {
    if (warp_ == 3) return function(std::integral_constant<int, 3>{});
    if (warp_ == 2) return function(std::integral_constant<int, 2>{});
    if (warp_ == 1) return function(std::integral_constant<int, 1>{});
    function(std::integral_constant<int, 0>{});
  }

  // With C = -strict_lower(r K K^T r . G), the inverse times beta is (1 / beta - C)^-1. Let D hold
  // its diagonal blocks, and W = D C the rest of each row. It is then (I - W)^-1 D, and row w of
  // Y = (I - W)^-1 follows from Y_wj = W_wj + sum over j < i < w of Y_wi W_ij.
  template <int kRow>
  __device__ __forceinline__ void invert_row(Stage& stage, const Block (&gram)[kTileBlocks],
                                             const DecayRow& decay) const {
    AlongRows<float> norm(1.0F, 1.0F);
    const float* key_columns = stage.to_block_end;
    if (p_.normalize_qk) {
      norm = norm_factors(diagonal_of(gram[kRow]));
      norm.store(stage.read + kRow * kBlock);
      (norm * AlongRows<float>(stage.to_block_end + kRow * kBlock))
          .store(stage.key_columns + kRow * kBlock);
      key_columns = stage.key_columns;
      barrier_sync(own_barrier(), kWarpgroupThreads);
    }
    const AlongRows<float> negated(-norm.at[0], -norm.at[1]);
#pragma unroll
    for (int j = 0; j < kRow; ++j) {
      stage.scratch.store(kRow, j,
                          to_left<Q>(decay.left_of_diagonal(gram[j], j, negated, key_columns)));
    }
    Block corner =
        decay.on_diagonal(gram[kRow], kRow, negated * AlongRows<float>(stage.beta + kRow * kBlock));
    if (p_.normalize_qk) corner = scaled_columns(corner, stage.read + kRow * kBlock);
    const Block diagonal = scaled_columns(invert_unit_lower<Q>(corner), stage.beta + kRow * kBlock);
    const Left<Q> d = to_left<Q>(diagonal);
    if constexpr (kRow + 1 < kTileBlocks) stage.scratch.store(kRow, kRow, d);

    Block y[kTileBlocks];
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kRow; ++j) y[j] = multiply(d, stage.scratch.right<Q>(kRow, j));
    if constexpr (kRow + 1 < kTileBlocks) {
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kRow; ++j) stage.scratch.store(kRow, j, to_left<Q>(y[j]));
    }
    if constexpr (kRow == 0) barrier_arrive(inverse_barrier(), kWarpgroupThreads);

    stage.t.store(kRow, kRow, to_left<P>(scaled_rows(diagonal, norm)));
#pragma unroll
    for (int j = kRow + 1; j < kTileBlocks; ++j) stage.t.store(kRow, j, Left<P>{});
    decay.from_start(norm).store(stage.read + kRow * kBlock);
    if constexpr (kRow > 0) barrier_sync(inverse_barrier(), kWarpgroupThreads);

#pragma unroll
    for (int i = kRow - 1; i >= 0; --i) {
      const Left<Q> known = to_left<Q>(y[i]);
#pragma unroll
      for (int j = i - 1; j >= 0; --j) multiply_add(y[j], known, stage.scratch.right<Q>(i, j));
      y[i] = multiply(known, stage.scratch.right<Q>(i, i));
    }
#pragma unroll
    for (int j = kRow - 1; j >= 0; --j) stage.t.store(kRow, j, to_left<P>(scaled_rows(y[j], norm)));
  }

  // On the ordinary cores, while Q K^T has the tensor cores.
  __device__ __forceinline__ AlongRows<float> query_norms(const Stage& stage) const {
    float sums[4] = {};
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) {
      const Block queries = to_block(stage.q[j / kTileBlocks].left<P>(warp_, j % kTileBlocks));
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[e % 4] += queries.x[e] * queries.x[e];
    }
    AlongRows<float> squares(sums[0] + sums[1], sums[2] + sums[3]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      squares.at[i % 2] += __shfl_xor_sync(kAllLanes, squares.at[i % 2], 1 + i / 2);
    return norm_factors(squares);
  }

  __device__ __forceinline__ void form_p(Stage& stage) const {
    Block scores[kTileBlocks];
    hand_over();
    start_gram<P, kKeyBlocks>(scores, stage.q, stage.k);
    wgmma_commit();
    AlongRows<float> factor(p_.scale, p_.scale);
    if (p_.normalize_qk) {
      const AlongRows<float> norm = query_norms(stage);
      factor = {p_.scale * norm.at[0], p_.scale * norm.at[1]};
    }
    finish<0>(scores);
    with_row([&]<int kRow>(std::integral_constant<int, kRow>) {
      const DecayRow decay(stage, kRow);
      decay.from_start(factor).store(stage.query + kRow * kBlock);
#pragma unroll
      for (int j = 0; j < kRow; ++j) {
        stage.p.store(kRow, j,
                      to_left<P>(decay.left_of_diagonal(scores[j], j, factor, stage.to_block_end)));
      }
      stage.p.store(kRow, kRow,
                    to_left<P>(lower_triangle(decay.on_diagonal(scores[kRow], kRow, factor))));
#pragma unroll
      for (int j = kRow + 1; j < kTileBlocks; ++j) stage.p.store(kRow, j, Left<P>{});
    });
  }

  const ForwardParams& params_;
  const ForwardProblem& p_;
  Stage* stages_;
  int which_;
  int warp_;
  GateWarp& gates_;
  Copier<kKeyBlocks / kTileBlocks, kOutputs> copier_;
  Cursor cursor_;
};

}  // namespace gdn::cuda::hopper
