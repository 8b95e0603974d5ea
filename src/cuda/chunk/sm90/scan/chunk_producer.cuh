// The two warpgroups that fill a block's buffers; see kernel.cuh. Each takes every other step.
#pragma once

#include "cuda/chunk/sm90/scan/copier.cuh"
#include "cuda/chunk/sm90/scan/factor_maker.cuh"
#include "cuda/chunk/sm90/scan/gate_warp.cuh"

namespace gdn::cuda::hopper {

// Without kOutputs, no task has summaries or output chunks.
template <class P, int kKeyFrags, bool kOutputs, bool kReversed>
class ChunkProducer {
 public:
  __device__ __forceinline__ ChunkProducer(const ScanParams& params, Buffer* buffers,
                                           ParkedGates* gates, int warp)
      : params_(params),
        p_(params.problem),
        buffers_(buffers),
        gates_(gates),
        which_(warp / kWarpgroupWarps % 2),
        warp_(warp % kWarpgroupWarps),
        copier_(params, warp_, own_barrier()),
        maker_(params, warp_, own_barrier()) {}

  __device__ __forceinline__ void run(const Task& task) {
    if constexpr (kOutputs) {
      if (task.exchanges_states()) {
        step([&](Buffer& buffer) {
          copier_.exchange_states(buffer, task);
          pass_on(buffer);
        });
      }
      for (int index = task.first_summary; index < task.end_summary; ++index) {
        step([&](Buffer& buffer) {
          copier_.load_summary(buffer, params_.workspace->summaries()[index]);
          pass_on(buffer);
        });
      }
    }
    if (task.first_chunk >= task.end_chunk) return;
    const int own_first = task.first_chunk + !is_mine();
    if (!is_mine()) cursor_.advance();
    if (warp_ == kGateWarp) gates().begin(p_, task, task.place_of(own_first, kReversed));
#pragma unroll 1
    for (int chunk = own_first - 2; chunk < task.end_chunk; chunk += 2) produce(task, chunk);
  }

  // Stores what is still in the buffers.
  __device__ __forceinline__ void drain() {
#pragma unroll 1
    for (int i = 0; i < kBuffers; ++i) step([&](Buffer& buffer) { copier_.flush(buffer); });
  }

 private:
  __device__ __forceinline__ bool is_mine() const { return cursor_.producer() == which_; }
  __device__ __forceinline__ int own_barrier() const { return kProducerBarriers + which_; }
  __device__ __forceinline__ GateWarp gates() const {
    return {gates_[which_], buffers_[which_].scratch()};
  }

  // If the next step is this producer's, calls function(buffer) once the buffer is free.
  template <class Function>
  __device__ __forceinline__ void step(Function function) {
    if (is_mine()) {
      Buffer& buffer = buffers_[cursor_.index()];
      buffer.done.wait(cursor_.parity() ^ 1);
      function(buffer);
    }
    cursor_.advance();
  }

  // The arrivals of a step that has nothing to compute.
  __device__ __forceinline__ void pass_on(Buffer& buffer) const {
    if (warp_ == kGateWarp) buffer.loaded.arrive();
    buffer.t_ready.arrive();
    buffer.p_ready.arrive();
  }

  // A chunk before the task's first only gets this producer's first one ready. Code that runs for
  // the first time is slow to fetch, so there is no second copy for that.
  __device__ __forceinline__ void produce(const Task& task, int chunk) {
    Buffer& buffer = buffers_[cursor_.index()];
    if (chunk >= task.first_chunk) await_inputs(buffer, task, chunk);

      // Agreeing on whether the inverse needs balancing would delay T. So a warp that finds a long
      // key holds its arrival back, and all go round again.
#pragma unroll 1
    for (bool balances = false;; balances = true) {
      const bool is_long = chunk >= task.first_chunk && form_t(buffer, task, chunk, balances);
      if (balances) break;

      // The warps with short rows have time for this producer's next chunk.
      if (warp_ == kGateWarp && chunk + 2 < task.end_chunk) {
        gates().template park<kReversed>(p_, task, task.place_of(chunk + 2, kReversed));
      }
      const Cursor next = cursor_.two_steps_on();
      copier_.look_ahead(buffers_[next.index()], next.parity() ^ 1, task, chunk + 2);
      if (chunk < task.first_chunk) return;
      if (p_.normalize_qk || !barrier_any(own_barrier(), kWarpgroupThreads, is_long)) break;
    }
    if (copier_.needs_queries(task, chunk)) form_p(buffer, task, chunk);
    buffer.p_ready.arrive();
    cursor_.advance();
    if (chunk + 1 < task.end_chunk) cursor_.advance();
  }

  __device__ __forceinline__ void await_inputs(Buffer& buffer, const Task& task, int chunk) const {
    buffer.done.wait(cursor_.parity() ^ 1);
    copier_.load_keys(buffer, task, chunk);
    if (warp_ == kGateWarp) {
      fill_gate_vectors<kReversed>(buffer.factors, gates().parked(), p_.scale);
      buffer.loaded.arrive();
    }
    buffer.loaded.wait(cursor_.parity());
    if (maker_.converts_inputs()) maker_.convert_inputs(buffer);
  }

  // Returns whether this warp has a long key.
  __device__ __forceinline__ bool form_t(Buffer& buffer, const Task& task, int chunk,
                                         bool balances) const {
    Frag16 gram[kTileFrags];
    maker_.start_with_keys(gram, buffer.kq.key_columns(), buffer);
    if (!balances) copier_.load_values(buffer, task, chunk);
    wgmma_await<0>(gram);
    if (kOutputs && maker_.largest_square(gram) > 1.0F + kUnitKeyError && task.watches_keys &&
        chunk >= task.watched_chunk)
      watched_window(params_).drops_too_much = 1;
    const bool is_long = maker_.form_t(buffer, gram, balances, kInverseBarriers + cursor_.index());
    publish_to_async_units();
    if (balances) barrier_sync(own_barrier(), kWarpgroupThreads);
    if (is_long == balances) buffer.t_ready.arrive();
    return is_long;
  }

  __device__ __forceinline__ void form_p(Buffer& buffer, const Task& task, int chunk) const {
    if (p_.normalize_qk) {
      maker_.find_query_norms(buffer);
      barrier_sync(own_barrier(), kWarpgroupThreads);
    }
    Frag16 scores[kTileFrags];
    maker_.start_with_keys(scores, buffer.kq.query_columns(), buffer);
    maker_.form_p(buffer, scores, task, chunk, kOutputs && chunk >= task.first_output_chunk);
    publish_to_async_units();
  }

  const ScanParams& params_;
  const RuleProblem& p_;
  Buffer* buffers_;
  ParkedGates* gates_;
  int which_;
  int warp_;
  Copier<kKeyFrags / kTileFrags, kOutputs, kReversed> copier_;
  FactorMaker<P, kKeyFrags, kReversed, Buffer> maker_;
  Cursor cursor_;
};

}  // namespace gdn::cuda::hopper
