// The warpgroups that carry the state from chunk to chunk; see pipeline.cuh.
//
// Everything is transposed, so that each product's left operand is the previous result and stays
// in registers. Warp w of the eight has value columns 16 w to 16 w + 15.
#pragma once

#include "cuda/common/state_rows.cuh"
#include "cuda/hopper/pipeline.cuh"

namespace gdn::cuda::hopper {

template <class P, int kKeyBlocks>
class Carrier {
 public:
  __device__ __forceinline__ Carrier(Stage* stages, int warp) : stages_(stages), warp_(warp) {
    state_.clear();
  }

  __device__ __forceinline__ void start_from_zero() { state_.clear(); }

  __device__ __forceinline__ void start_from_identity() {
    state_.clear();
    add_to_diagonal(1.0F);
  }

  // Leaves the state in the stage, and takes the one that is there if it is `incoming`.
  __device__ __forceinline__ void exchange_states(bool keys_inner, bool incoming) {
    Stage& stage = stages_[cursor_.index()];
    stage.loaded.wait(cursor_.parity());
    stage.t_ready.wait(cursor_.parity());  // a state that TMA cannot read is gathered by then
    if (keys_inner) {
      swap_with<true>(stage.state());
    } else {
      swap_with<false>(stage.state());
    }
    state_.shift = 0;
    if (!incoming) state_.clear();
    publish_to_async_units();
    leave_without_products(stage);
  }

  // Z = decay Z + Z M + N. Both factors of the product are brought to float16's range first.
  __device__ __forceinline__ void fold() {
    Stage& stage = stages_[cursor_.index()];
    stage.loaded.wait(cursor_.parity());
    const Summary::Scales& scales = stage.scales;
    const float row_scale = scales.m[lane_id() % kKeyBlocks];
    const float m_scale = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(row_scale)));
    const float z_scale = magnitude();
    const float factor = row_scale * inverse_power(m_scale) * inverse_power(z_scale);
    const float scale = m_scale * z_scale;
    Left<Float16> z[kKeyTiles][kTileBlocks];
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) {
      z[j / kTileBlocks][j % kTileBlocks] =
          to_left<Float16>(scaled(state_.z[j], __shfl_sync(kAllLanes, factor, j)));
    }
    Block product[kKeyBlocks];
    hand_over(z);
    start_times<false>(product, z[0], stage.summary_m());
    wgmma_commit();
    if constexpr (kKeyTiles == 2) {
      start_times<true>(product, z[1], stage.summary_m() + kKeyTiles);
      wgmma_commit();
      finish<1>(z[0]);  // which frees the registers to read N
    }

    const Tile* n = stage.summary_n() + half() * kKeyTiles;
    const float decay = scales.decay;
    const float n_scale = scales.n[warp_];
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) {
      const Block added = to_block(n[j / kTileBlocks].left<Float16>(row(), j % kTileBlocks));
      state_.z[j] =
          make_block([&](int e) { return decay * state_.z[j].x[e] + n_scale * added.x[e]; });
    }
    pin(state_.z);
    finish<0>(product, z[kKeyTiles - 1]);
    leave_without_products(stage);
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) {
      state_.z[j] = make_block([&](int e) { return state_.z[j].x[e] + scale * product[j].x[e]; });
    }
  }

  // Call this between a new state and its first chunk; the chunks then keep it in range.
  __device__ __forceinline__ void fit_operand_range() { state_.fit_operand_range(); }

  // One chunk. Returns its decay.
  template <bool kOutputs>
  __device__ __forceinline__ float advance() {
    Stage& stage = stages_[cursor_.index()];
    const uint32_t parity = cursor_.parity();
    Tile& values = stage.v[half()];

    // Z K^T and Z Q^T. The second half of Z Q^T runs while the residual is formed, in the registers
    // of the first half of the operand.
    Left<P> z[kKeyTiles][kTileBlocks];
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j)
      z[j / kTileBlocks][j % kTileBlocks] = to_left<P>(state_.z[j]);
    Block recalled[kTileBlocks];
    Block output[kTileBlocks];
    stage.loaded.wait(parity);
    hand_over(z);
    constexpr int kLast = kKeyTiles - 1;
    if constexpr (kOutputs && kLast > 0) start_times_transposed<false>(output, z[0], &stage.q[0]);
    start_times_transposed<false>(recalled, z[0], &stage.k[0]);
    if constexpr (kLast > 0) start_times_transposed<true>(recalled, z[kLast], &stage.k[kLast]);
    wgmma_commit();
    if constexpr (kOutputs) {
      start_times_transposed<(kLast > 0)>(output, z[kLast], &stage.q[kLast]);
      wgmma_commit();
    }
    const int next_shift = state_.fitting_shift();
    const float scale = state_.scale();
    const float unscale = state_.unscale();
    const float rescale = state_.change_shift(next_shift);
    stage.t_ready.wait(parity);
    finish<kOutputs ? 1 : 0>(recalled);

    // U^T = (V^T - Z K^T read) T^T
    Left<P> residual[kTileBlocks];
#pragma unroll
    for (int j = 0; j < kTileBlocks; ++j) {
      const Block v = scaled(to_block(values.left_transposed<P>(j, row())), scale);
      const AlongColumns<float> read(stage.read + j * kBlock);
      residual[j] =
          to_left<P>(make_block([&](int e) { return v.x[e] - recalled[j].x[e] * read[e]; }));
    }
    if constexpr (kOutputs) finish<0>(output);
    Block update[kTileBlocks];
    hand_over(residual);
    start_times_transposed<false>(update, residual, &stage.t);
    wgmma_commit();
    const float decay = stage.decay;
    state_.multiply_by(decay * rescale);
    pin(state_.z);
    stage.p_ready.wait(parity);
    if constexpr (kOutputs) {
#pragma unroll
      for (int j = 0; j < kTileBlocks; ++j)
        output[j] = scaled_columns(output[j], stage.query + j * kBlock);
      pin(output);
    }
    finish<0>(update, residual);

    // O^T += U^T P^T and Z += U^T write K
    Left<P> u[kTileBlocks];
    if constexpr (kOutputs) {
#pragma unroll
      for (int j = 0; j < kTileBlocks; ++j) u[j] = to_left<P>(update[j]);
      hand_over(u);
      start_times_transposed<true>(output, u, &stage.p);
      wgmma_commit();
    }
    Left<P> written[kTileBlocks];
#pragma unroll
    for (int j = 0; j < kTileBlocks; ++j) {
      const AlongColumns<float> write(stage.write + j * kBlock);
      written[j] =
          to_left<P>(make_block([&](int e) { return update[j].x[e] * (write[e] * rescale); }));
    }
    hand_over(written);
    start_times<true>(state_.z, written, stage.k);
    wgmma_commit();
    if constexpr (kOutputs) {
      finish<1>(output, u);
#pragma unroll
      for (int j = 0; j < kTileBlocks; ++j) {
        values.store_transposed(j, row(), to_left<P>(scaled(output[j], unscale)));
      }
      publish_to_async_units();
    }
    finish<0>(state_.z, written);
    leave(stage);
    return decay;
  }

  // Stores the state as a summary's M or N. `decay` is the product of the chunks' decays.
  __device__ __forceinline__ void store_summary(Summary& summary, bool is_m, float decay) {
    if (is_m) add_to_diagonal(-decay * state_.scale());
    const float scale = magnitude();
    // Runs without outputs have no queries, so their tiles can put the rows in order.
    Tile* ordered = stages_[half()].q;
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) {
      ordered[j / kTileBlocks].store(row(), j % kTileBlocks,
                                     to_left<Float16>(scaled(state_.z[j], inverse_power(scale))));
    }
    __syncwarp();
    Tile* tiles = (is_m ? summary.m : summary.n) + half() * kKeyTiles;
#pragma unroll
    for (int i = 0; i < 4 * kKeyTiles; ++i) {
      const int at = row() * kBlock + i % 4 * 4 + lane_id() / 8;
      tiles[i / 4].piece[at][lane_id() % 8] = ordered[i / 4].piece[at][lane_id() % 8];
    }
    if (lane_id() == 0) {
      (is_m ? summary.scales.m : summary.scales.n)[warp_] = scale * state_.unscale();
      if (is_m && warp_ == 0) summary.scales.decay = decay;
    }
  }

 private:
  static constexpr int kKeyTiles = kKeyBlocks / kTileBlocks;

  __device__ __forceinline__ int half() const { return warp_ / kWarpgroupWarps; }
  __device__ __forceinline__ int row() const { return warp_ % kWarpgroupWarps; }

  template <bool kKeysInner>
  __device__ __forceinline__ void swap_with(StateImage& image) {
    const int first_value = warp_ * kBlock + row_of(0);
    const int first_key = column_of(0);
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) {
      const auto element = [&](int e) -> float& {
        const int value = first_value + (e & 2) * 4;
        const int key = first_key + j * kBlock + e % 2 + e / 4 * 8;
        return kKeysInner ? image.at(value, key) : image.at(key, value);
      };
      const Block taken = make_block(element);
#pragma unroll
      for (int e = 0; e < 8; ++e) element(e) = state_.z[j].x[e] * state_.unscale();
      state_.z[j] = taken;
    }
  }

  // Every step passes every barrier, so that their phases stay together.
  __device__ __forceinline__ void leave_without_products(Stage& stage) {
    stage.t_ready.wait(cursor_.parity());
    stage.p_ready.wait(cursor_.parity());
    leave(stage);
  }

  __device__ __forceinline__ void leave(Stage& stage) {
    stage.done.arrive();
    cursor_.advance();
  }

  // The power of two just below this warp's largest |z|, kept where its inverse is finite too.
  __device__ __forceinline__ float magnitude() const {
    return power_of_two(min(max(state_.largest_exponent(), -126), 126));
  }

  __device__ __forceinline__ static float inverse_power(float power) {
    return __int_as_float((254 << 23) - __float_as_int(power));
  }

  __device__ __forceinline__ void add_to_diagonal(float value) {
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) {
      const float added = j == warp_ ? value : 0.0F;
      state_.z[j] =
          make_block([&](int e) { return state_.z[j].x[e] + (on_diagonal(e) ? added : 0.0F); });
    }
  }

  Stage* stages_;
  int warp_;
  Cursor cursor_;
  StateRows<P, kKeyBlocks> state_;
};

}  // namespace gdn::cuda::hopper
