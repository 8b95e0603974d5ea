// The warpgroups that carry the state from chunk to chunk; see kernel.cuh.
//
// Everything is transposed, so that each product's left operand is the previous result and stays
// in registers. Warp w of the eight has value columns 16 w to 16 w + 15.
#pragma once

#include "cuda/chunk/sm90/channel/pipeline.cuh"
#include "cuda/rule/state_transfer.cuh"

namespace gdn::cuda::hopper::channel {

template <Pass kPass>
class Consumer {
  static constexpr bool kReversed = kPass == Pass::kReverse;
  static constexpr bool kSaves = kPass == Pass::kSaving;
  using P = BFloat16;
  static constexpr int kSegmentChunks = kSegment / kTokens;

 public:
  __device__ __forceinline__ Consumer(const Params& params, int warp)
      : params_(params), p_(params.problem), warp_(warp) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (uint32_t count = 0;; ++count) {
      TaskSlot& slot = shared().tasks[count % kTaskSlots];
      slot.posted.wait(count / kTaskSlots % 2);
      const int consumers = uniform(slot.task.chain.consumers);
      if (consumers == 0) return;
      if (half() < consumers) carry(slot.task, kDoneArrivals / kWarpgroupWarps + 1 - consumers);
      in_one_lane([&] { slot.finished.arrive(); });
    }
  }

 private:
  __device__ __forceinline__ int half() const { return warp_ / kWarpgroupWarps; }
  __device__ __forceinline__ int row() const { return warp_ % kWarpgroupWarps; }

  __device__ __forceinline__ portable::MatrixRows rows_of(const Chain& chain, int slot) const {
    return {slot, chain.head, chain.first_value + warp_ * kFragSide};
  }

  // The chunks come in runs, which end at checkpoints.
  __device__ __forceinline__ void carry(const Task& task, uint32_t arrivals) {
    const Chain& chain = task.chain;
    if (task.read_slot != kNoSlot) {
      portable::load_state(state_, p_, portable::pinned(p_.initial_state),
                           rows_of(chain, task.read_slot));
    } else {
      state_.fill(task.broken ? NAN : 0.0F);
    }
    pin(state_.z);  // or ptxas copies the state in every chunk
    is_next_ready_ = false;
    const uint32_t first_step = uniform(task.first_step);
#pragma unroll 1
    for (int run = 0, chunk = 0;; ++run) {
      const bool is_last = kReversed || run >= p_.slots.checkpoint_columns ||
                           uniform(chunk + task.interval > chain.span.length / kTokens);
      const int end = uniform(is_last ? chain.chunks : chunk + task.interval);
#pragma unroll 1
      for (; chunk < end; ++chunk) {
        const Step step{first_step + chunk};
        if (!is_next_ready_) step.slot().ready.wait(step.parity());
        kReversed ? retreat(step, chain, end - 1 - chunk, chunk == 0) : advance(step, chain, chunk);
        if (is_elected()) step.slot().done.arrive_for(arrivals);
      }
      const int slot = is_last ? task.write_slot : p_.slots.checkpoint_slot(task.sequence, run);
      if (slot != kNoSlot)
        store_state(is_last ? p_.final_state : p_.checkpoint_state, rows_of(chain, slot));
      if (is_last) return;
    }
  }

  // Storing the accumulators themselves, and not a product, would spill registers in every chunk.
  __device__ __forceinline__ void store_state(const View<4>& states,
                                              const portable::MatrixRows& rows) const {
    StateRows<P, kKeyFrags> copy = state_;
    const float one = static_cast<float>(min(p_.key_dim, 1));
    multiply_rows(copy.z, {one, one});
    portable::store_state(copy, p_, portable::pinned(states), rows);
  }

  __device__ __forceinline__ void advance(Step step, const Chain& chain, int place) {
    Buffer& buffer = step.buffer();
    Tile& values = *from_half(&buffer.values, half());

    if (kSaves && place % kSegmentChunks == 0) save_state(chain, place);

    // [E^T, O^T] = [V^T T^T, 0] + Z [W; Q']^T. The registers hold only five fragments of the
    // rounded state, so the last three take the place of the first.
    Frag16 both[2 * kChunkFrags] = {};
    auto& residuals = reinterpret_cast<Frag16(&)[kChunkFrags]>(both[0]);
    auto& output = reinterpret_cast<Frag16(&)[kChunkFrags]>(both[kChunkFrags]);
    const TileColumns keys(buffer.kq);
    Left<P> outer[3], inner[2];
    round_all(outer, state_.z);
    round_all(inner, state_.z + 3);
    wgmma_acquire();
    start_shared_product<P, kChunkFrags>(residuals, TileRows(&values),
                                         TileColumns(buffer.t_and_p()));
    wgmma_commit();
    wgmma_await<0>(residuals);
    wgmma_acquire(outer, inner, both);
    start_part<0>(both, outer, keys);
    start_part<3>(both, inner, keys);
    wgmma_await<1>(outer);
    keep_arithmetic_below();
    round_all(outer, state_.z + 5);
    wgmma_acquire(outer);
    start_part<5>(both, outer, keys);
    decay(buffer);

    // O^T += E^T P^T and Z += E^T K'. The first is made as wide as `both`, with rows of K' in front
    // of P, since ptxas serialises every wgmma if one takes only the later half of its registers.
    wgmma_await<0>(residuals, output, inner, outer);
    Left<P> e[kChunkFrags];
    round_all(e, residuals);
    wgmma_acquire(e, state_.z, both);
    start_product<true>(both, e, TileColumns(buffer.p(0)));
    wgmma_commit();
    start_product<true>(state_.z, e, TileRows(buffer.rest));
    wgmma_commit();
    look_ahead(step);
    wgmma_await<1>(both);
#pragma unroll
    for (int j = 0; j < kChunkFrags; ++j) values.store_transposed(j, row(), to_left<P>(output[j]));
    wgmma_await<0>(state_.z, e);

    if (!kSaves) return;
    const int column = place % kSegmentChunks * kChunkFrags;
    save(params_.saved.residuals, chain, place, column, e);
    if (place % 2 == 0 && place == chain.chunks - 1) {
      const Left<P> zeros[kChunkFrags] = {};
      save(params_.saved.residuals, chain, place, column + kChunkFrags, zeros);
    }
  }

  __device__ __forceinline__ void retreat(Step step, const Chain& chain, int place, bool is_first) {
    Buffer& buffer = step.buffer();
    Tile& values = *from_half(&buffer.values, half());

    // X^T = dO^T P T + Z W^T
    Frag16 gradients[kChunkFrags];
    Left<P> z[kKeyFrags];
    round_all(z, state_.z);
    if (is_first || place % kSegmentChunks == kSegmentChunks - 1)
      save(params_.saved.states, chain, place, 0, z);
    wgmma_acquire(z);
    start_shared_product<P, kChunkFrags>(gradients, TileRows(&values),
                                         TileColumns(buffer.p(kTokens)));
    wgmma_commit();
    start_product<true>(gradients, z, TileColumns(buffer.kq));
    wgmma_commit();
    wgmma_await<1>();  // without a wait here, ptxas adds one for both groups

    // Z += dO^T Q' + X^T K'
    decay(buffer);
    wgmma_acquire(state_.z);
    start_shared_product<P, kChunkFrags, true>(state_.z, TileRows(&values),
                                               TileRows(from_half(buffer.kq, 1)));
    wgmma_commit();
    wgmma_await<1>(gradients, z);
    Left<P> x[kChunkFrags], d_v[kChunkFrags];
    round_all(x, gradients);
    wgmma_acquire(x);
    start_product<true>(state_.z, x, TileRows(buffer.rest));
    wgmma_commit();
#pragma unroll
    for (int j = 0; j < kChunkFrags; ++j)
      d_v[j] = to_left<P>(scaled_columns(gradients[j], buffer.betas() + j * kFragSide));
    wgmma_await<1>();
#pragma unroll
    for (int j = 0; j < kChunkFrags; ++j) values.store_transposed(j, row(), d_v[j]);
    look_ahead(step);
    wgmma_await<0>(state_.z, x);
    save(params_.saved.residuals, chain, place, place % kSegmentChunks * kChunkFrags, x);
  }

  // Hides the barrier's latency behind a step's last product.
  __device__ __forceinline__ void look_ahead(Step step) {
    const Step next{step.number + 1};
    is_next_ready_ = next.slot().ready.is_over(next.parity());
    __syncwarp();
  }

  // ptxas moves arithmetic up past a wait for wgmma, and then lacks the registers that the wait
  // frees. It moves nothing past a branch.
  __device__ __forceinline__ void keep_arithmetic_below() const {
    uint32_t warp = warp_;
    pin(warp);
    if (warp >= kWarpSize) __trap();
  }

  // Starts, as one group, the part of a product that sums over the fragments of keys from kFirst
  // on.
  template <int kFirst, int N>
  __device__ __forceinline__ static void start_part(Frag16 (&product)[2 * kChunkFrags],
                                                    Left<P> (&z)[N], const TileColumns<>& keys) {
#pragma unroll
    for (int j = 0; j < N; ++j) wgmma<true, false>(product, z[j], keys.step(kFirst + j));
    wgmma_commit();
  }

  template <int N>
  __device__ __forceinline__ static void round_all(Left<P> (&rounded)[N], const Frag16* frags) {
#pragma unroll
    for (int j = 0; j < N; ++j) rounded[j] = to_left<P>(frags[j]);
  }

  __device__ __forceinline__ void save_state(const Chain& chain, int place) const {
    Left<P> z[kKeyFrags];
    round_all(z, state_.z);
    save(params_.saved.states, chain, place, 0, z);
  }

  __device__ __forceinline__ void decay(Buffer& buffer) {
    const float4* mine = reinterpret_cast<const float4*>(buffer.decays()) + lane_id() % 4;
#pragma unroll
    for (int j = 0; j < kKeyFrags; ++j) {
      const float4 four = mine[4 * j];
      const float factor[] = {four.x, four.y, four.z, four.w};
      state_.z[j] = make_frag([&](int e) { return state_.z[j].x[e] * factor[e % 2 + e / 4 * 2]; });
    }
    pin(state_.z);
  }

  // Stores fragments in this warp's row of the matrix of the segment that holds a chunk.
  template <int N>
  __device__ __forceinline__ void save(const SegmentMatrices& matrices, const Chain& chain,
                                       int place, int first_column,
                                       const Left<P> (&frags)[N]) const {
    const int index = chain.first_value / kFragSide + warp_;
    if (index >= matrices.rows) return;
    const int segment = chain.first_segment + place / kSegmentChunks;
    PackedFrag* first =
        reinterpret_cast<PackedFrag*>(matrices.row(segment, chain.head, index)) + first_column;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (N == kChunkFrags || j < matrices.columns) first[j].store(frags[j]);
    }
  }

  const Params& params_;
  const RuleProblem& p_;
  int warp_;
  bool is_next_ready_;
  StateRows<P, kKeyFrags> state_;
};

}  // namespace gdn::cuda::hopper::channel
