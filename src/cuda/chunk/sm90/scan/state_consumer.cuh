// The warpgroups that carry the state from chunk to chunk; see kernel.cuh.
//
// Everything is transposed, so that each product's left operand is the previous result and stays
// in registers. Warp w of the eight has value columns 16 w to 16 w + 15.
#pragma once

#include "cuda/chunk/sm90/scan/saved_row.cuh"
#include "cuda/rule/state_transfer.cuh"

namespace gdn::cuda::hopper {

// `Buffer` is that of the scan or of a relay.
template <class P, int kKeyFrags, Pass kPass, class Buffer>
class StateConsumer {
 public:
  __device__ __forceinline__ StateConsumer(const ScanParams& params, Buffer* buffers, int warp)
      : params_(params), buffers_(buffers), warp_(warp) {
    state_.fill(0.0F);
  }

  __device__ __forceinline__ void find_first_state(const Task& task) {
    if (task.exchanges_states()) {
      exchange_states(task);
    } else {
      state_.fill(0.0F);
    }
    if (task.start == Task::kNaN) state_.fill(NAN);
    for (int index = task.first_summary; index < task.end_summary; ++index) fold();
  }

  __device__ __forceinline__ void run_chunks(const Task& task) {
    if (half() * kTileSide >= params_.problem.value_dim) return skip_chunks(task);
    for (int chunk = task.first_chunk; chunk < task.first_output_chunk; ++chunk)
      advance<false>(task, chunk);
    for (int chunk = task.first_output_chunk; chunk < task.end_chunk; ++chunk) {
      if (chunk == task.watched_chunk && chunk > 0) note_size_at_window();
      advance<true>(task, chunk);
    }
    if (task.watched_chunk > 0 && task.sequel != Task::kSameChain) check_window();
  }

  // For a relay, which has no tasks.
  __device__ __forceinline__ void start_from(float value) { state_.fill(value); }
  __device__ __forceinline__ void take_state() {
    move_state<true, false>(params_.incoming_dtype,
                            [](const Frag16&, const Frag16& taken) { return taken; });
  }
  __device__ __forceinline__ void give_state() {
    move_state<false, true>(params_.problem.final_state.dtype,
                            [](const Frag16& held, const Frag16&) { return held; });
  }

  // Straight from the registers, so that the other roles need no step for it.
  __device__ __forceinline__ void write_checkpoint(const Unit& unit, int slot) const {
    const RuleProblem& p = params_.problem;
    const View<4> pool = portable::pinned(p.checkpoint_state);
    // Storing the accumulators themselves, not a product, would spill registers in every chunk.
    StateRows<P, kKeyFrags> copy = state_;
    const float one = static_cast<float>(min(p.slots.checkpoint_columns, 1));
    multiply_rows(copy.z, {one, one});
    portable::store_state(copy, p, pool, {slot, unit.head, unit.first_value + warp_ * kFragSide});
    order_async_accesses_to_global();  // the final state may go to the same slot
  }

  // One chunk. Returns its decay.
  template <bool kOutputs>
  __device__ __forceinline__ float advance(const ChunkSource& source, int chunk) {
    if constexpr (kPass == Pass::kReverse) {
      return reverse_chunk<kOutputs>(source, source.place_of(chunk, true));
    } else {
      return forward_chunk<kOutputs>(source, chunk);
    }
  }

  // A run from the identity with V = 0 gives a summary's M, and one from zero gives its N.
  __device__ __forceinline__ void summarise(const Task& task, Summary& summary) {
    state_.fill(0.0F);
    if (task.start == Task::kIdentity) add_to_diagonal({1.0F, 1.0F});
    float decay = 1.0F;
    Exponents set_aside = unshifted();
    for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) {
      // M shrinks out of float16's range, which would slow every later chunk. With V = 0, the scale
      // of its rows is free.
      if (kNeedsShifts<P> && task.start == Task::kIdentity && (chunk - task.first_chunk) % 8 == 0)
        state_.enlarge(set_aside);
      decay *= advance<false>(task, chunk);
    }
    state_.shift = {state_.shift.at[0] + set_aside.at[0], state_.shift.at[1] + set_aside.at[1]};
    state_.remove_shift();
    task.start == Task::kIdentity ? store_m(summary, decay) : store_n(summary);
  }

 private:
  static constexpr int kKeyTiles = kKeyFrags / kTileFrags;

  // For the second warpgroup of a head with at most 64 values. In a wider head's last unit it stays
  // busy, or the block would run ahead of its team, which is slower.
  __device__ __forceinline__ void skip_chunks(const Task& task) {
#pragma unroll 1
    for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) {
      Buffer& buffer = buffers_[cursor_.index()];
      wait_for_whole_step(buffer);
      leave(buffer);
    }
  }

  // Leaves the state in the buffer and takes the one that is there, as far as the task wants
  // either.
  __device__ __forceinline__ void exchange_states(const Task& task) {
    const bool loads = task.loads_state();
    const bool keeps = task.start == Task::kHeld;
    move_state<true, true>(
        loads ? params_.incoming_dtype : params_.outgoing_dtype(task.finished.slot),
        [&](const Frag16& held, const Frag16& taken) {
          return make_frag([&](int e) { return keeps ? held.x[e] : taken.x[e]; });
        });
    if (!keeps && !loads) state_.fill(0.0F);
  }

  template <bool kTakes, bool kGives, class Function>
  __device__ __forceinline__ void move_state(DType dtype, Function choose) {
    Buffer& buffer = buffers_[cursor_.index()];
    wait_for_whole_step(buffer);
    if (kGives) state_.remove_shift();
    StateImage& image = buffer.state();
    if (params_.keys_inner) {
      image.swap<true, kTakes, kGives>(state_.z, warp_, dtype, choose);
    } else {
      image.swap<false, kTakes, kGives>(state_.z, warp_, dtype, choose);
    }
    publish_to_async_units();
    leave(buffer);
  }

  // Z = Z diag(kept) + N + Z M. In float16 the sum is formed in a unit, one for each row, in which
  // the product's operands fit.
  __device__ __forceinline__ void fold() {
    Buffer& buffer = buffers_[cursor_.index()];
    wait_for_whole_step(buffer);
    const Summary& summary = buffer.summary();
    Exponents unit = unshifted();
    AlongRows<float> to_unit(1.0F, 1.0F);
    AlongRows<float> of_n(1.0F, 1.0F);
    if constexpr (kNeedsShifts<P>) {
      const int of_keys = exponent_of(summary.m_scales[lane_id() % kKeyFrags]);
      const int of_m = max(__reduce_max_sync(kAllLanes, of_keys), -kLargestGain);
      const AlongRows<float> n_scale(summary.n_scales + warp_ * kFragSide);
      unit = row_exponents(state_.z);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        unit.at[i] =
            min(max(max(unit.at[i] + of_m, exponent_of(n_scale.at[i]) - kLargestGain), -126), 126);
      }
      to_unit = reshift(unshifted(), unit);
      of_n = n_scale * to_unit;
    }
    Left<P> z[kKeyTiles][kTileFrags];
#pragma unroll
    for (int j = 0; j < kKeyFrags; ++j) {
      const Frag16 held = scaled_rows(state_.z[j], to_unit);
      z[j / kTileFrags][j % kTileFrags] =
          to_left<P>(scaled(held, kNeedsShifts<P> ? summary.m_scales[j] : 1.0F));
      const Frag16 added = to_frag(summary.n[warp_][j].left<P>());
      const AlongColumns<float> kept(summary.kept + j * kFragSide);
      state_.z[j] = make_frag([&](int e) { return kept[e] * held.x[e] + of_n[e] * added.x[e]; });
    }
    wgmma_acquire(z, state_.z);
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i)
      start_product<true>(state_.z, z[i], PackedFragRows(summary.m + i * kTileFrags));
    wgmma_commit();
    wgmma_await<0>(state_.z, z);
    leave(buffer);
    if constexpr (kNeedsShifts<P>) multiply_rows(state_.z, reshift(unit, unshifted()));
  }

  // `decay` is the product of the run's decays.
  __device__ __forceinline__ void store_m(Summary& summary, float decay) {
    if (warp_ >= kKeyFrags) return;
    AlongRows<float> kept(0.0F, 0.0F);
#pragma unroll
    for (int j = 0; j < kKeyFrags; ++j) {
      const AlongRows<float> diagonal = diagonal_of(state_.z[j]);
      kept = {j == warp_ ? diagonal.at[0] : kept.at[0], j == warp_ ? diagonal.at[1] : kept.at[1]};
    }
#pragma unroll
    for (float& entry : kept.at) entry = entry > decay / 2 ? decay : 0.0F;
    kept.store(summary.kept + warp_ * kFragSide);
    add_to_diagonal(kept * AlongRows(-1.0F, -1.0F));
    if (!kNeedsShifts<P>) return store_rows(summary.m, {1.0F, 1.0F});
    const AlongRows<float> of_rows = magnitudes();
    const float scale = power_of_two(warp_exponent(fmaxf(of_rows.at[0], of_rows.at[1])));
    if (lane_id() == 0) summary.m_scales[warp_] = scale;
    store_rows(summary.m, {scale, scale});
  }

  __device__ __forceinline__ void store_n(Summary& summary) const {
    if (!kNeedsShifts<P>) return store_rows(summary.n, {1.0F, 1.0F});
    const AlongRows<float> scales = magnitudes();
    scales.store(summary.n_scales + warp_ * kFragSide);
    store_rows(summary.n, scales);
  }

  __device__ __forceinline__ void store_rows(Summary::Matrix& matrix,
                                             const AlongRows<float>& scales) const {
#pragma unroll
    for (int j = 0; j < kKeyFrags; ++j)
      matrix[warp_][j].store(
          to_left<P>(kNeedsShifts<P> ? scaled_rows(state_.z[j], inverses(scales)) : state_.z[j]));
  }

  // The next block takes the state before its window as zero. That leaves out at most 2^gain of it,
  // which must be small beside the state at the cut in every value column. It is not if the state
  // was far larger before, or NaN.
  __device__ __forceinline__ void note_size_at_window() const {
    state_.exponents_with_nan().store(params_.workspace->watched[blockIdx.x] + warp_ * kFragSide);
  }

  __device__ __forceinline__ void check_window() const {
    constexpr int kMargin = 14;  // 10 bits, and 4 between a column's largest element and its norm
    Window& window = watched_window(params_);
    __syncwarp();
    const AlongRows<int16_t> before(params_.workspace->watched[blockIdx.x] + warp_ * kFragSide);
    const AlongRows<int16_t> after = state_.exponents_with_nan();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool matters = before.at[i] + window.gain + kMargin > after.at[i];
      if (before.at[i] == kExponentOfNaN || matters) window.drops_too_much = 1;
    }
  }

  __device__ __forceinline__ int half() const { return warp_ / kWarpgroupWarps; }
  __device__ __forceinline__ int row() const { return warp_ % kWarpgroupWarps; }

  template <bool kOutputs>
  __device__ __forceinline__ float forward_chunk(const ChunkSource& source, int chunk) {
    constexpr bool kSaves = kOutputs && kPass == Pass::kSaving;
    Buffer& buffer = buffers_[cursor_.index()];
    const uint32_t parity = cursor_.parity();
    Tile& values = buffer.v[half()];

    // Z K^T and Z Q^T. The second half of Z Q^T runs while the residual is formed, in the registers
    // of the first half of the operand.
    constexpr bool kSavesOperands = kSaves && !kNeedsShifts<P>;
    const SavedRow saved_state(params_.saved.states, source, chunk, warp_, 0, chunk % 2 == 0);
    if constexpr (kSaves && kNeedsShifts<P>) saved_state.store(state_.z, state_.unshift());
    Frag16 recalled[kTileFrags], output[kTileFrags];
    Left<P> z[kKeyTiles][kTileFrags];
    round_state(z);
    __half2 state_sizes{};
    if constexpr (kNeedsShifts<P>) {
      state_sizes = lane_sizes<kKeyFrags>(z[0]);
      if (!__all_sync(kAllLanes, state_.is_unshifted() & is_in_range(state_sizes, state_sizes))) {
        state_.fit_operand_range();
        round_state(z);
        state_sizes = __float2half2_rn(INFINITY);
      }
    }
    buffer.loaded.wait(parity);
    wgmma_acquire(z);
    constexpr int kLast = kKeyTiles - 1;
    const auto& half = buffer.kq.half;
    const auto saving_state = [&](int first) {
      return [&, first](int step) {
        const int j = first + step / 2;
        if constexpr (kSavesOperands)
          if (step % 2 == 1) saved_state.store(j, z[j / kTileFrags][j % kTileFrags]);
      };
    };
    if constexpr (kOutputs && kLast > 0)
      start_product<false>(output, z[0], TileColumns(&half[0].q));
    start_product<false>(recalled, z[0], TileColumns(&half[0].k), saving_state(0));
    if constexpr (kLast > 0) {
      wgmma_commit();
      start_product<true>(recalled, z[kLast], TileColumns(&half[kLast].k), saving_state(2));
    }
    wgmma_commit();
    if constexpr (kOutputs) {
      start_product<(kLast > 0)>(output, z[kLast], TileColumns(&half[kLast].q), saving_state(4));
      wgmma_commit();
    }
    buffer.await_t(parity);
    if constexpr (kLast > 0 && !kNeedsShifts<P>) wgmma_await<kOutputs ? 2 : 1>(z[0]);
    Left<P> residual[kTileFrags];
#pragma unroll
    for (int j = 0; j < kTileFrags; ++j) residual[j] = values.template left_transposed<P>(j, row());
    ChunkShifts shifts;
    if constexpr (kNeedsShifts<P>) {
      const float write = buffer.factors.largest_write;
      const bool is_ordinary =
          is_ordinary_chunk(state_sizes, lane_sizes<kTileFrags>(residual), write);
      const bool needs_none =
          __all_sync(kAllLanes, is_ordinary & (buffer.factors.key_exponent == 0));
      wgmma_await<0>(recalled);  // finding shifts takes the registers of z
      if (!needs_none) {
        shifts = {state_.shift, state_.exponents(), row_exponents(residual),
                  buffer.factors.key_exponent, exponent_of(write)};
        shifts.align(residual, recalled);
      }
    } else {
      keep_loads_above();
      wgmma_await<kOutputs ? 1 : 0>(recalled);
    }

    // E^T = (V^T - Z K^T read) T^T
#pragma unroll
    for (int j = 0; j < kTileFrags; ++j) {
      const Frag16 v = to_frag(residual[j]);
      const AlongColumns<float> read(buffer.factors.by_key[ChunkFactors::kRead] + j * kFragSide);
      residual[j] =
          to_left<P>(make_frag([&](int e) { return v.x[e] - recalled[j].x[e] * read[e]; }));
    }

    if constexpr (kOutputs && kNeedsShifts<P>) wgmma_await<0>(output);
    Frag16 update[kTileFrags];
    wgmma_acquire(residual);
    start_product<false>(update, residual, TileColumns(&buffer.factors.t), saving_state(6));
    wgmma_commit();
    if constexpr (kOutputs && !kNeedsShifts<P>) wgmma_await<1>(output, z[kLast]);
    __syncwarp();  // or ptxas puts the next multiplications between those products, and delays them
    const float decay = buffer.factors.decay;
    multiply_rows(state_.z, state_.decay_factor(decay, shifts));
    pin(state_.z);
    buffer.await_p(parity);
    if constexpr (kOutputs) {
      if constexpr (kNeedsShifts<P>) {
        const int4 of_p = reinterpret_cast<const int4&>(buffer.factors.p_shifts);
        shifts.any |= (of_p.x | of_p.y | of_p.z | of_p.w) != 0;
        if (shifts.any) reshift_output(output, buffer, shifts.state, shifts.residuals, -1);
      }
#pragma unroll
      for (int j = 0; j < kTileFrags; ++j)
        output[j] = scaled_columns(output[j], buffer.factors.query + j * kFragSide);
      pin(output);
    }
    if constexpr (!kNeedsShifts<P>) buffer.await_again(parity);
    wgmma_await<0>(update, residual);

    // O^T += E^T P^T and Z += E^T write K
    const SavedRow saved_residuals(params_.saved.residuals, source, chunk, warp_,
                                   chunk % 2 * kTileFrags, true);
    if constexpr (kSaves && kNeedsShifts<P>)
      saved_residuals.store(update, reshift(shifts.residuals, unshifted()));
    Left<P> u[kTileFrags], written[kTileFrags];
    const TileRows<2> keys = buffer.kq.key_rows();
    const auto write = [&](int first, int end) {
      round_written(written, update, buffer, first, end);
#pragma unroll
      for (int j = first; j < end; ++j) pin(written[j]);
      wgmma_acquire();
#pragma unroll
      for (int j = first; j < end; ++j) wgmma<true, true>(state_.z, written[j], keys.step(j));
    };
    // Starting half of the second product first keeps the tensor cores busy. With shifts it loses.
    constexpr int kEarly = kNeedsShifts<P> ? 0 : kTileFrags / 2;
    if constexpr (kEarly > 0) write(0, kEarly);
    if constexpr (kOutputs) {
#pragma unroll
      for (int j = 0; j < kTileFrags; ++j) u[j] = to_left<P>(update[j]);
      if (kSavesOperands) saved_residuals.store_two(0, u);
      wgmma_acquire(u);
      start_product<true>(output, u, TileColumns(&buffer.factors.p));
      wgmma_commit();
    }
    if (shifts.any) multiply_rows(update, reshift(shifts.residuals, shifts.writes));
    write(kEarly, kTileFrags);
    wgmma_commit();
    if constexpr (kOutputs) {
      wgmma_await<1>(output, u);
      if (kSavesOperands) saved_residuals.store_two(2, u);
      if (shifts.any) reshift_output(output, buffer, shifts.residuals, unshifted(), 1);
#pragma unroll
      for (int j = 0; j < kTileFrags; ++j) {
        values.store_transposed(j, row(), to_left<P>(output[j]));
      }
      publish_output();
    }
    wgmma_await<0>(state_.z, written);
    leave(buffer);
    return decay;
  }

  // `place` is the chunk's in its sequence.
  template <bool kOutputs>
  __device__ __forceinline__ float reverse_chunk(const ChunkSource& source, int place) {
    Buffer& buffer = buffers_[cursor_.index()];
    const uint32_t parity = cursor_.parity();
    Tile& values = buffer.v[half()];

    // Z K^T
    const SavedRow saved(params_.saved.states, source, place, warp_, 0,
                         place % 2 == 1 || (place + 1) * kChunk >= source.span.length);
    const bool from_float16 = params_.problem.k.dtype == DType::kFloat16;
    Frag16 recalled[kTileFrags];
    Left<P> z[kKeyTiles][kTileFrags];
    round_state(z);
    buffer.loaded.wait(parity);
    if (from_float16) buffer.await_t(parity);  // K and Q have been converted by then
    wgmma_acquire(z);
    const auto save = [&](int j) {
      if (kOutputs) saved.store(j, z[j / kTileFrags][j % kTileFrags]);
    };
    const auto saving = [&](int first) {
      return [&, first](int step) {
        if (step % 2 == 1) save(first + step / 2);
      };
    };
    start_product<false>(recalled, z[0], TileColumns(&buffer.kq.half[0].k), saving(0));
    start_product<true>(recalled, z[1], TileColumns(&buffer.kq.half[1].k), saving(2));
    wgmma_commit();

    buffer.await_t(parity);
    const float decay = buffer.factors.decay;
    multiply_rows(state_.z, {decay, decay});
    pin(state_.z);
    Left<P> upstream[kTileFrags];
#pragma unroll
    for (int j = 0; j < kTileFrags; ++j) upstream[j] = values.template left_transposed<P>(j, row());
    if (from_float16) {
#pragma unroll
      for (Left<P>& frag : upstream) frag = to_bfloat16(frag.plane[0]);
    }
    save(4);
    buffer.await_p(parity);
    wgmma_await<0>(recalled, z);
    save(5);

    // Y^T = Z K^T read + dO^T P
#pragma unroll
    for (int j = 0; j < kTileFrags; ++j) {
      recalled[j] =
          scaled_columns(recalled[j], buffer.factors.by_key[ChunkFactors::kRead] + j * kFragSide);
    }
    wgmma_acquire(recalled, upstream);
    start_product<true>(recalled, upstream, TileRows(&buffer.factors.p), saving(6));
    wgmma_commit();
    Left<P> scaled_d_o[kTileFrags];
#pragma unroll
    for (int j = 0; j < kTileFrags; ++j) {
      const Frag16 d_o = to_frag(upstream[j]);
      scaled_d_o[j] = to_left<P>(scaled_columns(d_o, buffer.factors.query + j * kFragSide));
    }
    wgmma_await<0>(recalled, upstream);

    // X^T = Y^T T, and Z += dO^T query Q
    Left<P> y[kTileFrags];
#pragma unroll
    for (int j = 0; j < kTileFrags; ++j) y[j] = to_left<P>(recalled[j]);
    Frag16 x[kTileFrags];
    wgmma_acquire(y, scaled_d_o, state_.z);
    start_product<false>(x, y, TileRows(&buffer.factors.t));
    wgmma_commit();
    start_product<true>(state_.z, scaled_d_o, buffer.kq.query_rows());
    wgmma_commit();
    wgmma_await<1>(x, y);

    // Z += X^T write K
    Left<P> written[kTileFrags];
    round_written(written, x, buffer);
    wgmma_acquire(written);
    start_product<true>(state_.z, written, buffer.kq.key_rows());
    wgmma_commit();
    if constexpr (kOutputs) {
#pragma unroll
      for (int j = 0; j < kTileFrags; ++j) {
        values.store_transposed(
            j, row(), to_left<P>(scaled_columns(x[j], buffer.factors.beta + j * kFragSide)));
      }
      publish_output();
    }

    wgmma_await<0>(state_.z, scaled_d_o, written);
    leave(buffer);
    return decay;
  }

  // CUDA 12.9's ptxas crashes on a proxy fence that comes straight before a wait for wgmma.
  __device__ __forceinline__ static void publish_output() {
    publish_to_async_units();
    __syncwarp();
  }

  __device__ __forceinline__ static void round_written(Left<P> (&written)[kTileFrags],
                                                       const Frag16 (&residuals)[kTileFrags],
                                                       const Buffer& buffer, int first = 0,
                                                       int end = kTileFrags) {
#pragma unroll
    for (int j = first; j < end; ++j) {
      written[j] = to_left<P>(scaled_columns(
          residuals[j], buffer.factors.by_key[ChunkFactors::kWrite] + j * kFragSide));
    }
  }

  // While it collects E^T P^T, the output also has the shifts of P: `sign` adds or removes them.
  __device__ __forceinline__ static void reshift_output(Frag16 (&output)[kTileFrags],
                                                        const Buffer& buffer, const Exponents& from,
                                                        const Exponents& to, int sign) {
#pragma unroll
    for (int j = 0; j < kTileFrags; ++j)
      output[j] = scaled_rows(output[j], reshift(from, to, sign * buffer.factors.p_shifts[j]));
  }

  __device__ __forceinline__ void round_state(Left<P> (&z)[kKeyTiles][kTileFrags]) const {
#pragma unroll
    for (int j = 0; j < kKeyFrags; ++j) z[j / kTileFrags][j % kTileFrags] = to_left<P>(state_.z[j]);
  }

  // Every step passes every barrier, so that their phases stay together.
  __device__ __forceinline__ void wait_for_whole_step(Buffer& buffer) const {
    buffer.loaded.wait(cursor_.parity());
    buffer.await_t(cursor_.parity());
    buffer.await_p(cursor_.parity());
  }

  __device__ __forceinline__ void leave(Buffer& buffer) {
    buffer.done.arrive();
    cursor_.advance();
  }

  // The power of two just below each row's largest |z|, kept where its inverse is finite too.
  __device__ __forceinline__ AlongRows<float> magnitudes() const {
    const Exponents rows = row_exponents(state_.z);
    return {power_of_two(min(rows.at[0], 126)), power_of_two(min(rows.at[1], 126))};
  }

  __device__ __forceinline__ static AlongRows<float> inverses(const AlongRows<float>& powers) {
    return {inverse_power(powers.at[0]), inverse_power(powers.at[1])};
  }

  __device__ __forceinline__ void add_to_diagonal(const AlongRows<float>& values) {
#pragma unroll
    for (int j = 0; j < kKeyFrags; ++j) {
      state_.z[j] = make_frag([&](int e) {
        return state_.z[j].x[e] + (on_diagonal(e) && j == warp_ ? values[e] : 0.0F);
      });
    }
  }

  const ScanParams& params_;
  Buffer* buffers_;
  int warp_;
  Cursor cursor_;
  StateRows<P, kKeyFrags> state_;
};

}  // namespace gdn::cuda::hopper
