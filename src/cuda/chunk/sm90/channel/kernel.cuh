// The scan with a gate for each key channel, forward or in reverse, in chunks of 32 tokens.
// docs/algorithm.md has the notation; r and p normalise keys and queries.
//
// Producers fold every factor of a token or a channel into a chunk's *factors*, so that consumers
// do little but multiply. With C = strict_lower(r gram(K, K) r), Q' = scale p Q+ and
// T = (I - N)^-1:
//
//   forward                                 reverse
//   N  = -C beta                            N  = -beta C
//   P  = scale p gram(Q, K) r beta          P  = scale p gram(Q, K) r
//   W  = -T r K+                            W  = T^T r K-
//   K' = beta r K-                          K' = -beta r K+
//
//   E = T V + W S                           X  = T^T P^T dO + W dS
//   O = Q' S + P E                          dV = beta X
//   S = diag(exp(c_last)) S + K'^T E        dS = diag(exp(c_last)) dS + Q'^T dO + K'^T X
//
//   role       file           warps
//   consumer   consumer.cuh   Warpgroups 0 and 1 each carry 64 value columns of the state
//   producer   producer.cuh   Warpgroups 2 and 3 form the factors of alternate steps
//   loader     loader.cuh     One warp of warpgroup 4 decides what each step is, and loads it
//   storer     storer.cuh     Two more store the results of alternate steps
//   watcher    ring.cuh       In a relay, the last looks out for factors from other blocks
//
// A block runs whole chains by itself. In a relay it either takes its factors from a ring,
// and its producers rest, or gives them to rings, and its consumers rest. The bits are the same.
// Every step passes every barrier, and uses the next of five buffers:
//
//   barrier    arrivals                      waits       guards
//   loaded     loader (bytes)                producer    the job; q, k, the gates and beta
//   ready      producer, loader (bytes)      consumers   the factors and v
//   done       consumers, or else producer   storer      the outputs, or the factors to give
//   free       storer                        loader      the whole buffer
//   posted     loader                        consumers   a task
//   finished   consumers                     loader      its slot
#pragma once

#include "cuda/chunk/sm90/channel/consumer.cuh"
#include "cuda/chunk/sm90/channel/loader.cuh"
#include "cuda/chunk/sm90/channel/producer.cuh"
#include "cuda/chunk/sm90/channel/storer.cuh"
#include "cuda/rule/padding.cuh"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda::hopper::channel {

inline constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
inline constexpr int kProducerWarps = kProducers * kWarpgroupWarps;
inline constexpr int kLoaderWarp = kConsumerWarps + kProducerWarps;
inline constexpr int kThreads = (kLoaderWarp + kWarpgroupWarps) * kWarpSize;

// The five warpgroups start with 96 each.
inline constexpr int kConsumerRegisters = 144;
inline constexpr int kProducerRegisters = 80;
inline constexpr int kLoaderRegisters = 32;

__device__ __forceinline__ void init_barriers() {
  if (lane_id() < kStepSlots) {
    StepSlot& slot = shared().steps[lane_id()];
    slot.loaded.init(1);
    slot.ready.init(kWarpgroupWarps + 1);
    slot.done.init(kDoneArrivals);
    slot.free.init(1);
  }
  if (lane_id() < kTaskSlots) {
    TaskSlot& slot = shared().tasks[lane_id()];
    slot.posted.init(1);
    slot.finished.init(kConsumerWarps);
  }
  if (lane_id() == 0) {
    shared().ready_until = 0;
    shared().has_given_up = false;
  }
  publish_to_async_units();
}

template <Pass kPass>
__global__ void __launch_bounds__(kThreads, 1)
    channel_scan_kernel(const __grid_constant__ Params params) {
  constexpr bool kReversed = kPass == Pass::kReverse;
  const int warp = warp_id();
  if (warp == 0) {
    const Plan plan = params.knows_lengths ? params.plan : make_plan(params);
    if (lane_id() == 0) shared().plan = plan;
  } else if (warp == 1) {
    init_barriers();
  } else if (warp == 2 && params.problem.tokens > 0 && is_elected()) {
    prefetch_map(params.g);
    prefetch_map(params.k);
    prefetch_map(params.q);
    prefetch_map(params.v);
  }
  __syncthreads();
  if (warp < kConsumerWarps) {
    grow_registers<kConsumerRegisters>();
    Consumer<kPass>(params, warp).run();
  } else if (warp < kLoaderWarp) {
    shrink_registers<kProducerRegisters>();
    const int index = warp - kConsumerWarps;
    Producer<kReversed>(params, index / kWarpgroupWarps, index % kWarpgroupWarps).run();
    if (!kReversed) {
      fill_uncomputed_outputs(params.problem, index * gridDim.x + blockIdx.x,
                              kProducerWarps * gridDim.x);
    }
  } else {
    shrink_registers<kLoaderRegisters>();
    if (warp == kLoaderWarp) {
      Loader<kReversed>(params).run();
    } else if (warp <= kLoaderWarp + kStorers) {
      run_storer(params, warp - kLoaderWarp - 1);
    } else if (blockIdx.x < carrying_blocks(params)) {
      Ring(params, own_ring()).watch();
    }
  }
}

template <Pass kPass>
void start_scan(const Params& params, const Launch& launch) {
  start<channel_scan_kernel<kPass>>(
      {params.shape.blocks, kThreads, sizeof(Shared), params.counters != nullptr}, launch, params);
}

}  // namespace gdn::cuda::hopper::channel
