// The warpgroups that load chunks and form T and P; see pipeline.cuh. Warp w has block row w.
#pragma once

#include "cuda/common/inverse.cuh"
#include "cuda/hopper/loader.cuh"

namespace gdn::cuda::hopper {

// Without kOutputs, no task has summaries or output chunks.
template <class P, int kKeyBlocks, bool kOutputs>
class Preparer {
  using Q = InversePrecision<P>;

 public:
  __device__ __forceinline__ Preparer(const ForwardParams& params, Stage* stages, int which, int warp)
      : params_(params),
        p_(params.problem),
        stages_(stages),
        which_(which),
        warp_(warp),
        loader_(params, warp, barrier()) {}

  __device__ __forceinline__ void run(const Task& task) {
    for (int index = task.first_summary; kOutputs && index < task.end_summary; ++index, cursor_.advance()) {
      if (cursor_.preparer() != which_) continue;
      Stage& stage = stages_[cursor_.index()];
      loader_.load_summary(stage, cursor_.parity(), params_.workspace->summaries[index]);
      arrive_as_warp(stage.t_ready);
      arrive_as_warp(stage.p_ready);
    }
    for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk, cursor_.advance()) {
      if (cursor_.preparer() != which_) continue;
      Stage& stage = stages_[cursor_.index()];
      loader_.load_chunk(stage, cursor_.parity(), task, chunk);
      form_t(stage);
      publish_to_async_units();
      arrive_as_warp(stage.t_ready);
      if (kOutputs && chunk >= task.first_output_chunk) {
        form_p(stage);
        publish_to_async_units();
      }
      arrive_as_warp(stage.p_ready);
    }
  }

  // Stores the outputs that are still in the stages.
  __device__ __forceinline__ void drain() {
    for (int step = 0; step < kStages; ++step, cursor_.advance()) {
      if (cursor_.preparer() == which_) loader_.flush(stages_[cursor_.index()], cursor_.parity());
    }
  }

 private:
  __device__ __forceinline__ int barrier() const { return 1 + which_; }

  __device__ __forceinline__ AlongRows<float> my_rows(const float* vector) const {
    return AlongRows<float>(vector + warp_ * kBlock);
  }

  // row[warp_], without the indexing that would move the row out of the registers.
  __device__ __forceinline__ Block on_diagonal(const Block (&row)[kTileBlocks]) const {
    return make_block([&](int e) {
      const float x[] = {row[0].x[e], row[1].x[e], row[2].x[e], row[3].x[e]};
      const float low = warp_ % 2 == 0 ? +x[0] : +x[1];
      const float high = warp_ % 2 == 0 ? +x[2] : +x[3];
      return warp_ < 2 ? low : high;
    });
  }

  // Block j of this warp's row of a product, times G and a factor for each row.
  __device__ __forceinline__ static Block decayed(const Block& product, const Stage& stage, int j,
                                                  const AlongRows<float>& later,
                                                  const AlongRows<float>& factor) {
    const AlongColumns<float> earlier(stage.gate_sum + j * kBlock);
    return make_block(
        [&](int e) { return product.x[e] * factor[e] * fast_exp2(later[e] - earlier[e]); });
  }

  __device__ __forceinline__ void store_from_start(const AlongRows<float>& factor,
                                                   const AlongRows<float>& gate_sum,
                                                   float* vector) const {
    AlongRows<float>(factor.at[0] * fast_exp2(gate_sum.at[0]), factor.at[1] * fast_exp2(gate_sum.at[1]))
        .store(vector + warp_ * kBlock);
  }

  __device__ __forceinline__ void form_t(Stage& stage) const {
    Block gram[kTileBlocks];
    hand_over();
    start_gram<P, kKeyBlocks>(gram, stage.k, stage.k);
    wgmma_commit();
    const AlongRows<float> gate_sum = my_rows(stage.gate_sum);
    const AlongRows<float> beta = my_rows(stage.beta);
    finish<0>(gram);

    AlongRows<float> norm(1.0F, 1.0F);
    if (p_.normalize_qk) {
      norm = norm_factors(diagonal_of(on_diagonal(gram)));
      norm.store(stage.key_norm + warp_ * kBlock);
      barrier_sync(barrier(), kWarpgroupThreads);
#pragma unroll
      for (int j = 0; j < kTileBlocks; ++j) gram[j] = scaled_columns(gram[j], stage.key_norm + j * kBlock);
    }
    store_from_start(norm, gate_sum, stage.read);

    // N = -L. The diagonal block stays in registers and is inverted there.
    const AlongRows<float> factor(-beta.at[0] * norm.at[0], -beta.at[1] * norm.at[1]);
#pragma unroll
    for (int j = 0; j + 1 < kTileBlocks; ++j) {
      if (j < warp_) stage.scratch.store(warp_, j, to_left<Q>(decayed(gram[j], stage, j, gate_sum, factor)));
    }
    const Block inverse = invert_unit_lower<Q>(decayed(on_diagonal(gram), stage, warp_, gate_sum, factor));
    Left<Q> row[kTileBlocks] = {to_left<Q>(inverse)};  // row[d] is d blocks left of the diagonal
    stage.scratch.store(warp_, warp_, row[0]);

    const auto store_t = [&](int j, const Block& x) {
      const AlongColumns<float> weight(stage.beta + j * kBlock);
      stage.t.store(warp_, j, to_left<P>(make_block([&](int e) { return x.x[e] * norm[e] * weight[e]; })));
    };
    store_t(warp_, inverse);
    barrier_sync(barrier(), kWarpgroupThreads);

    // X_wj = (sum over j < i <= w of X_wi N_ij) X_jj, from the diagonal leftwards.
#pragma unroll
    for (int distance = 1; distance < kTileBlocks; ++distance) {
      const int j = warp_ - distance;
      if (j < 0) {
        stage.t.store(warp_, j + kTileBlocks, Left<P>{});
        continue;
      }
      Block sum{};
#pragma unroll
      for (int d = 0; d < distance; ++d) multiply_add(sum, row[d], stage.scratch.right<Q>(warp_ - d, j));
      const Block x = multiply(to_left<Q>(sum), stage.scratch.right<Q>(j, j));
      row[distance] = to_left<Q>(x);
      store_t(j, x);
    }
  }

  __device__ __forceinline__ AlongRows<float> query_norms(const Stage& stage) const {
    Block squares{};
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) {
      const Left<P> queries = stage.q[j / kTileBlocks].left<P>(warp_, j % kTileBlocks);
      multiply_add(squares, queries, transposed(queries));
    }
    return norm_factors(diagonal_of(squares));
  }

  __device__ __forceinline__ void form_p(Stage& stage) const {
    AlongRows<float> factor(p_.scale, p_.scale);
    if (p_.normalize_qk) {
      const AlongRows<float> norm = query_norms(stage);
      factor = {p_.scale * norm.at[0], p_.scale * norm.at[1]};
    }
    Block scores[kTileBlocks];
    hand_over();
    start_gram<P, kKeyBlocks>(scores, stage.q, stage.k);
    wgmma_commit();
    const AlongRows<float> gate_sum = my_rows(stage.gate_sum);
    store_from_start(factor, gate_sum, stage.query);
    finish<0>(scores);
#pragma unroll
    for (int j = 0; j < kTileBlocks; ++j) {
      Left<P> rounded{};
      if (j <= warp_) {
        const Block block = decayed(scores[j], stage, j, gate_sum, factor);
        rounded = j < warp_ ? to_left<P>(block) : to_left<P>(lower_triangle(block));
      }
      stage.p.store(warp_, j, rounded);
    }
  }

  const ForwardParams& params_;
  const ForwardProblem& p_;
  Stage* stages_;
  int which_;
  int warp_;
  Loader<kKeyBlocks / kTileBlocks> loader_;
  Cursor cursor_;
};

}  // namespace gdn::cuda::hopper
