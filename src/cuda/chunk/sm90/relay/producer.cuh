// The warpgroups of a relay that form factors; see kernel.cuh.
#pragma once

#include "cuda/chunk/sm90/relay/pipeline.cuh"
#include "cuda/chunk/sm90/scan/factor_maker.cuh"
#include "cuda/chunk/sm90/scan/gate_warp.cuh"

namespace gdn::cuda::hopper {

// A consumers' block forms its first factors itself, sooner than they could come through the ring.
inline constexpr int kOwnChunks = 2;

template <class P, int kKeyFrags, bool kReversed>
class RelayProducer {
 public:
  __device__ __forceinline__ RelayProducer(const ScanParams& params, const Chain& chain, int unit,
                                           int warp)
      : params_(params),
        p_(params.problem),
        chain_(chain),
        unit_(unit),
        gates_(p_, chain.span, chain.unit.head),
        warp_(warp % kWarpgroupWarps),
        barrier_(1 + 2 * (warp / kWarpgroupWarps)),
        maker_(params, warp_, barrier_) {}

  // In a producers' block: the `turn`-th of every `apart` chunks.
  __device__ __forceinline__ void give(ProducerBuffer& own, int turn, const int& apart) {
    const int first = kOwnChunks + turn;
    const FactorBuffer buffer{own.kq, own.factors, own.query_norms};
    const auto ring = [&] { return Ring(params_.rings, own.unit); };
    if (first >= chain_.chunks) return;
    as_leader([&] {
      own.unit = unit_;
      own.loaded.init(1);
      publish_to_async_units();
    });
    request(own, first);
    load_gates(first);
    meet();

    int chunk = first;
    for (uint32_t parity = 0; chunk < chain_.chunks; chunk += apart, parity ^= 1) {
      const bool has_next = chunk + apart < chain_.chunks;
      LaneGates summed;
      if (warp_ == kGateWarp) summed = sum_gates(p_, gates_, raw_);
      own.loaded.wait(parity);
      Frag16 gram[kTileFrags], scores[kTileFrags];
      maker_.start_with_keys(gram, own.kq.key_columns(), buffer);
      if (chunk != first) as_leader([&] { ring().finish_giving(chunk - apart); });
      fill_vectors(buffer, summed);
      maker_.start_with_keys(scores, own.kq.query_columns(), buffer);
      wgmma_await<0>(gram, scores);
      meet();
      if (has_next) {
        request(own, chunk + apart);
        load_gates(chunk + apart);
      }

      maker_.form_t(buffer, gram, maker_.needs_balancing(buffer, gram), barrier_ + 1);
      await_clear_flags();
      const bool unwanted = warp_ == kGateWarp && !ring().await_place(chunk);
      if (barrier_any(barrier_, kWarpgroupThreads, unwanted)) {
        if (has_next) own.loaded.wait(parity ^ 1);
        return;
      }
      maker_.form_p(buffer, scores, chain_, chunk, true);
      publish_to_async_units();
      meet();
      as_leader([&] { ring().start_giving(chunk, own.factors); });
    }
    as_leader([&] { ring().finish_giving(chunk - apart); });
  }

  // In a consumer's block: the factors of every chunk. If the other blocks' producers are late,
  // they may not be resident at all. This warpgroup then forms the rest too, so that a call
  // finishes however few multiprocessors are free.
  __device__ __forceinline__ void fetch(ConsumerShared& shared, Sides sides) {
    const Ring ring(params_.rings, unit_);
    Cursor cursor;
    const auto pass_step = [&] {
      RelayBuffer& buffer = shared.buffers[cursor.index()];
      if (warp_ == kGateWarp) buffer.done.wait(cursor.parity() ^ 1);
      as_leader([&] { buffer.ready.arrive_for(kWarpgroupThreads); });
      cursor.advance();
    };
    if (chain_.read_slot != kNoSlot) pass_step();
    int chunk = 0;
#pragma unroll 1
    for (int end = min(kOwnChunks, chain_.chunks); chunk < chain_.chunks; end = chain_.chunks) {
#pragma unroll 1
      for (; chunk < end; ++chunk, cursor.advance())
        produce(shared.buffers[cursor.index()], cursor.parity(), shared.query_norms, chunk);
      if (chunk == chain_.chunks) break;
      if (warp_ == kGateWarp) {
        const int reached = take_from(ring, shared, sides, chunk, cursor);
        if (lane_id() == 0) shared.reached = reached;
      }
      meet();
      cursor.advance(shared.reached - chunk);
      chunk = shared.reached;
      if (chunk < chain_.chunks) quit(shared, cursor, sides);
    }
    if (chain_.write_slot != kNoSlot) pass_step();
  }

 private:
  __device__ __forceinline__ void meet() const { barrier_sync(barrier_, kWarpgroupThreads); }

  template <class Function>
  __device__ __forceinline__ void as_leader(Function function) const {
    if (warp_ != kGateWarp) return;
    if (is_elected()) function();
    __syncwarp();
  }

  // A mix's flags are clear before its relay starts.
  __device__ __forceinline__ void await_clear_flags() const {
    if (params_.mix_plan == nullptr) cudaGridDependencySynchronize();
  }

  // One warp brings the factors from `chunk` on. Returns the first chunk that did not come.
  __device__ __forceinline__ int take_from(const Ring& ring, ConsumerShared& shared, Sides sides,
                                           int chunk, Cursor cursor) const {
    await_clear_flags();
#pragma unroll 1
    for (int ready = 0; chunk < chain_.chunks; ++chunk, --ready, cursor.advance()) {
      if (ready == 0) ready = ring.await_ready(chunk);
      if (ready == 0) break;
      RelayBuffer& buffer = shared.buffers[cursor.index()];
      buffer.done.wait(cursor.parity() ^ 1);
      as_leader(
          [&] { ring.take(chunk, buffer.factors, buffer.ready, sides, chunk + 1 - kBuffers); });
    }
    return chunk;
  }

  // Waits until the consumers have finished every earlier step, and so every load from the ring.
  __device__ __forceinline__ void quit(ConsumerShared& shared, Cursor cursor, Sides sides) const {
    if (warp_ == kGateWarp) {
      for (int i = 0; i < kBuffers; ++i, cursor.advance())
        shared.buffers[cursor.index()].done.wait(cursor.parity() ^ 1);
    }
    as_leader([&] { Ring(params_.rings, unit_).quit(sides); });
    meet();
  }

  __device__ __forceinline__ void request(ProducerBuffer& own, int chunk) const {
    as_leader([&] {
      const Coordinates at =
          tile_at(p_, chain_.span, chain_.place_of(chunk, kReversed), chain_.unit.key_head, 0);
      own.kq.load<kKeyFrags / kTileFrags>(params_, at, true, own.loaded, kEvictNormally);
    });
  }

  __device__ __forceinline__ void load_gates(int chunk) {
    if (warp_ != kGateWarp) return;
    const int token = chain_.place_of(chunk, kReversed) * kChunk + 2 * lane_id();
    raw_[0] = gates_.load(p_, token);
    raw_[1] = gates_.load(p_, token + 1);
  }

  // A barrier must follow.
  __device__ __forceinline__ void fill_vectors(const FactorBuffer& buffer,
                                               const LaneGates& summed) const {
    if (warp_ == kGateWarp) fill_gate_vectors<kReversed>(buffer.factors, summed, p_.scale);
    if (!p_.normalize_qk) return;
    meet();
    maker_.find_query_norms(buffer);
  }

  __device__ __forceinline__ void produce(RelayBuffer& own, uint32_t parity, float* query_norms,
                                          int chunk) {
    const FactorBuffer buffer{own.kq, own.factors, query_norms};
    load_gates(chunk);
    LaneGates summed;
    if (warp_ == kGateWarp) summed = sum_gates(p_, gates_, raw_);
    own.done.wait(parity ^ 1);
    own.loaded.wait(parity);
    fill_vectors(buffer, summed);
    meet();
    Frag16 product[kTileFrags];
    maker_.start_with_keys(product, own.kq.key_columns(), buffer);
    wgmma_await<0>(product);
    maker_.form_t(buffer, product, maker_.needs_balancing(buffer, product), barrier_ + 1);
    meet();
    maker_.start_with_keys(product, own.kq.query_columns(), buffer);
    maker_.form_p(buffer, product, chain_, chunk, true);
    publish_to_async_units();
    own.ready.arrive();
    meet();
  }

  const ScanParams& params_;
  const RuleProblem& p_;
  const Chain& chain_;
  int unit_;
  GateReader gates_;
  RawGates raw_[2];
  int warp_;
  int barrier_;
  FactorMaker<P, kKeyFrags, kReversed, const FactorBuffer> maker_;
};

}  // namespace gdn::cuda::hopper
