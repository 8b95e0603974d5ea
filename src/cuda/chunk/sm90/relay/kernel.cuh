// The scan as a relay, for batches with fewer units than multiprocessors. The equations are those
// of scan/kernel.cuh, and so are the bits. Each unit has one or two *consumer blocks*, which only
// carry its state. All other blocks only form factors, and hand them over through a ring in L2.
//
// The host chooses a relay for all the sequences, or the scan one for the widest of a mix. The
// scan then has the other multiprocessors, and the blocks that are left over here return at once.
//
// A short prompt takes as long as its chain of cold instructions, so this kernel has no loop over
// tasks. A consumer block's steps go round three buffers:
//
//   barrier   arrivals                     waits             guards
//   loaded    copier (bytes)               consumers         q, k and v, or a state
//   ready     fetcher (and bytes)          consumers         the factors
//   done      the consumers' warps         copier, fetcher   the whole buffer; v holds O
//
//   role             file                      work
//   state consumer   scan/state_consumer.cuh   Warpgroups 0 and 1, or one of them
//   copier           copier.cuh                One warp of warpgroup 2 moves tokens and states
//   fetcher          producer.cuh              Warpgroup 3 takes the factors from the ring
//   producer         producer.cuh              Each warpgroup of a producer block takes every n-th
//                                              chunk of one unit
#pragma once

#include "cuda/chunk/sm90/relay/copier.cuh"
#include "cuda/chunk/sm90/relay/producer.cuh"
#include "cuda/chunk/sm90/scan/state_consumer.cuh"
#include "cuda/rule/padding.cuh"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda::hopper {

inline constexpr int kCopierRegisters = 40;
inline constexpr int kFetcherRegisters = 88;

// The chunks come in runs, which end at checkpoints.
template <bool kSlots, class Consumer>
__device__ __forceinline__ void carry(Consumer& consumer, const Chain& chain,
                                      const StateSlots& slots) {
#pragma unroll 1
  for (int run = 0, chunk = 0;; ++run) {
    const bool is_last = !kSlots || run >= slots.checkpoint_columns ||
                         chunk + chain.interval > min(chain.span.length / kChunk, chain.chunks);
    for (const int end = is_last ? chain.chunks : chunk + chain.interval; chunk < end; ++chunk)
      consumer.template advance<true>(chain, chunk);
    if (is_last) return;
    const int slot = slots.checkpoint_slot(chain.sequence, run);
    if (slot != kNoSlot) consumer.write_checkpoint(chain.unit, slot);
  }
}

template <class P, int kKeyFrags, Pass kPass>
__global__ void __launch_bounds__(kThreads, 1)
    relay_kernel(const __grid_constant__ ScanParams params) {
  static_assert(sizeof(RelayShared) <= kSharedMemoryLimit);
  constexpr bool kReversed = kPass == Pass::kReverse;

  const int warp = warp_id();
  const int group = warp / kWarpgroupWarps;
  prefetch_maps(params);
  // The scan's blocks admit this kernel only when its plan is in memory and its flags are clear.
  const MixPlan* plan = params.mix_plan;
  if (plan != nullptr) cudaTriggerProgrammaticLaunchCompletion();
  const auto planned = [&](int schedule::Schedule::*field) {
    return plan != nullptr ? __ldcg(&(plan->mix.relay.*field)) : params.schedule.*field;
  };
  const int units = planned(&schedule::Schedule::units);
  const int sides = planned(&schedule::Schedule::sides);
  const int producers = planned(&schedule::Schedule::producers);
  const int blocks = planned(&schedule::Schedule::blocks);
  const auto outlast_kernel_before = [] {
    if (blockIdx.x == gridDim.x - 1) cudaGridDependencySynchronize();
  };
  if (blockIdx.x >= blocks) return outlast_kernel_before();

  if (const int block = blockIdx.x - units * sides; block >= 0) {
    ProducerShared& shared = shared_storage<RelayShared>().producer;
    if (threadIdx.x == 0) {
      shared.consumer_blocks = units * sides;
      shared.producers = producers;
      shared.blocks = blocks;
    }
    __syncthreads();
    if (kReversed && block == 0 && threadIdx.x == 0) *params.next_item = 0;
    // A unit's first producers lie on different blocks.
    const auto [turn, unit] = divide(group * (blocks - units * sides) + block, units);
    if (turn < producers) {
      const Chain chain(params, unit);
      RelayProducer<P, kKeyFrags, kReversed>(params, chain, unit, warp)
          .give(shared.buffers[group], turn, shared.producers);
    }
    if (!kReversed) {
      constexpr int kWarps = kThreads / kWarpSize;
      const int first = shared.consumer_blocks;
      fill_uncomputed_outputs(params.problem, (blockIdx.x - first) * kWarps + warp_id(),
                              (shared.blocks - first) * kWarps);
    }
    return outlast_kernel_before();
  }

  ConsumerShared& shared = shared_storage<RelayShared>().consumer;
  const int unit = blockIdx.x >> (sides - 1);
  const int side = blockIdx.x & (sides - 1);
  const int end_side = sides == 2 ? side + 1 : 2;
  if (warp == 0 && lane_id() < kBuffers) {
    RelayBuffer& buffer = shared.buffers[lane_id()];
    buffer.loaded.init(1);
    buffer.ready.init(kWarpgroupThreads);
    buffer.done.init((end_side - side) * kWarpgroupThreads);
    publish_to_async_units();
  }
  if (warp == 1) {
    const Chain found(params, unit);
    if (lane_id() == 0) shared.chain = found;
  }
  __syncthreads();
  const Chain& chain = shared.chain;
  if (warp < kStateWarps) {
    grow_registers<kConsumerRegisters>();
    if (group < side || group >= end_side) return;
    StateConsumer<P, kKeyFrags, kPass, RelayBuffer> consumer(params, shared.buffers, warp);
    consumer.start_from(chain.broken ? NAN : 0.0F);
    if (chain.read_slot != kNoSlot) consumer.take_state();
    carry<kPass == Pass::kForward>(consumer, chain, params.problem.slots);
    if (chain.write_slot != kNoSlot) consumer.give_state();
  } else if (group == 2) {
    shrink_registers<kCopierRegisters>();
    if (warp % kWarpgroupWarps == 0)
      RelayCopier<kKeyFrags / kTileFrags, kReversed>(params, chain, shared.buffers, side, end_side)
          .run();
  } else {
    shrink_registers<kFetcherRegisters>();
    RelayProducer<P, kKeyFrags, kReversed>(params, chain, unit, warp)
        .fetch(shared, {side, end_side - 1});
  }
}

template <class P, Pass kPass>
void start_relay(const ScanParams& params, const Launch& launch) {
  with_key_frags<kPass>(params, [&](auto key_frags) {
    start<relay_kernel<P, key_frags, kPass>>(
        {params.shape.blocks, kThreads, sizeof(RelayShared), true}, launch, params);
  });
}

}  // namespace gdn::cuda::hopper
