// The shared memory of a relay's two kinds of block, and the chain that each works on.
#pragma once

#include "cuda/chunk/sm90/scan/pipeline.cuh"

namespace gdn::cuda::hopper {

// What FactorMaker needs. P's tile serves as scratch until T is done.
struct FactorBuffer {
  KeysAndQueries& kq;
  ChunkFactors& factors;
  float* query_norms;

  __device__ __forceinline__ Tile& scratch() const { return factors.p; }
  __device__ __forceinline__ float& query_norm(int token) const { return query_norms[token]; }
};

// One unit of one sequence. Its steps are the initial state if it has one, the chunks, and the
// final state if it has a slot.
struct Chain : ChunkSource {
  int sequence;
  int chunks;    // none if the sequence is skipped
  int interval;  // between checkpoints, in chunks; zero without any
  int read_slot;
  int write_slot;
  bool broken;

  // Called by a whole warp. Without a plan, the relay has every sequence.
  __device__ __forceinline__ Chain(const ScanParams& params, int index) {
    const RuleProblem& p = params.problem;
    const auto [chain, member] = params.teams.size.divide(index);
    const auto [place, track] = params.teams.chains_in_sequence.divide(chain);
    sequence = params.mix_plan != nullptr ? __ldcg(params.mix_plan->sequences + place) : place;
    CheckedSequence checked;
    read_slot = write_slot = sequence;
    if (params.uses_slots) {
      checked = check_sequence(p, sequence);
      read_slot = p.slots.reads_state(sequence) ? checked.read_slot : kNoSlot;
      write_slot = p.slots.write_slot(sequence);
    } else {
      const CheckedSpan found = PendingSpan(p, sequence).read(p, sequence);
      checked = {found.span, sequence, found.broken};
    }
    const bool skipped = checked.read_slot == kNoSlot;
    unit = params.teams.unit(p, track, member);
    span = checked.span;
    first_segment = params.saved.states.data != nullptr ? gdn::first_segment(p, sequence) : 0;
    chunks = skipped ? 0 : ceil_div(span.length, kChunk);
    interval = p.slots.checkpoint_columns > 0 ? p.slots.interval_of(sequence) / kChunk : 0;
    broken = checked.broken;
    if (broken || !p.initial_state.present()) read_slot = kNoSlot;
    if (skipped || !p.final_state.present()) write_slot = kNoSlot;
  }
};

struct alignas(1024) ProducerBuffer {
  KeysAndQueries kq;
  ChunkFactors factors;
  float query_norms[kChunk];
  Barrier loaded;
  int unit;  // the producer has no register for it
};

struct alignas(1024) RelayBuffer {
  KeysAndQueries kq;
  Tile v[2];
  ChunkFactors factors;
  Barrier loaded, ready, done;

  __device__ __forceinline__ StateImage& state() { return *reinterpret_cast<StateImage*>(this); }

  // For StateConsumer.
  __device__ __forceinline__ void await_t(uint32_t parity) { ready.wait(parity); }
  __device__ __forceinline__ void await_p(uint32_t /*parity*/) {}
  __device__ __forceinline__ void await_again(uint32_t parity) { ready.wait(parity); }
};

struct ConsumerShared {
  RelayBuffer buffers[kBuffers];
  float query_norms[kChunk];
  int reached;  // the first chunk whose factors did not come through the ring
  Chain chain;  // the consumers have no registers for it
};

struct ProducerShared {
  ProducerBuffer buffers[kWarpgroups];
  // The producers have no registers for these.
  int blocks;
  int consumer_blocks;
  int producers;  // of one unit
};

union RelayShared {
  ProducerShared producer;
  ConsumerShared consumer;
};

}  // namespace gdn::cuda::hopper
