// Hopper's scan: the kernel that carries the state through the chunks, forward or in reverse.
// docs/algorithm.md derives it, and docs/hopper.md describes its schedules.
//
// Let c be the running sum of the gate in a chunk, G_ij = exp(c_i - c_j) for i >= j, r and p the
// factors that normalise keys and queries, * the elementwise product, and
// C = strict_lower(r K K^T r * G). A forward chunk is
//
//   T = (I + C beta)^-1        P = scale p Q K^T r beta * G
//   E = T (V - r exp(c) K S)
//   O = scale p exp(c) Q S + P E
//   S = exp(c_last) S + K^T r beta exp(c_last - c) E
//
// and a reverse one, in which S is the state's gradient and dO and dV take the places of V and O:
//
//   T = (I + beta C)^-1        P = scale p Q K^T r * G
//   X = T^T (r exp(c_last - c) K S + P^T dO)
//   dV = beta X
//   S = exp(c_last) S + Q^T scale p exp(c) dO - K^T r beta exp(c) X
//
// T, P and the gates' vectors are a chunk's *factors*, and do not depend on the state. A *step* is
// one use of a buffer in shared memory: for a chunk, for a summary, or between tasks to bring an
// initial state and take a final one away. Steps go round three buffers:
//
//   barrier   arrivals                                  waits       guards
//   loaded    copier (Q and K bytes), gate warp         everyone    q, k, the gates' vectors
//   t_ready   copier (V bytes), the producer's warps    consumers   v, t
//   p_ready   the producer's warps                      consumers   p, query
//   done      the consumers' warps                      producer    the whole buffer; v holds O
//
// A block is persistent, and has four warpgroups:
//
//   role             file                 work
//   chunk producer   chunk_producer.cuh   Two take alternate steps. Each loads a chunk, forms its
//                                         factors, and stores the O that it finds
//   state consumer   state_consumer.cuh   Two take every step, each with 64 value columns of S
#pragma once

#include "cuda/chunk/sm90/scan/chunk_producer.cuh"
#include "cuda/chunk/sm90/scan/state_consumer.cuh"
#include "cuda/chunk/sm90/schedule/pieces.cuh"
#include "cuda/chunk/sm90/schedule/tasks.cuh"
#include "cuda/rule/padding.cuh"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda::hopper {

template <class Work>
struct ScanShared {
  union {
    Planning planning;  // until the block knows its tasks
    Buffer buffers[kBuffers];
  };
  ParkedGates gates[2];
  Work work;

  // Called by the whole block. The barriers lie past `planning`.
  __device__ __forceinline__ void init_barriers() {
    if (warp_id() != 1 || lane_id() >= kBuffers) return;
    Buffer& buffer = buffers[lane_id()];
    buffer.outgoing = Outgoing::kNothing;
    buffer.loaded.init(1 + kWarpSize);
    buffer.t_ready.init(1 + kWarpgroupThreads);
    buffer.p_ready.init(kWarpgroupThreads);
    buffer.done.init(kStateWarps * kWarpSize);
    publish_to_async_units();
  }
};

// Outputs and final states.
template <class P, int kKeyFrags, Pass kPass>
__global__ void __launch_bounds__(kThreads, 1)
    scan_kernel(const __grid_constant__ ScanParams params) {
  using Shared = ScanShared<Tasks<kPass == Pass::kForward>>;
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);
  auto& shared = shared_storage<Shared>();
  auto& tasks = shared.work;
  if (!params.plans_relay() && (params.workspace != nullptr || params.fewest_tokens > 0))
    cudaTriggerProgrammaticLaunchCompletion();  // for a relay, the short sequences or the repair
  if (!params.repairs) prefetch_maps(params);
  shared.init_barriers();
  if (threadIdx.x == 0) tasks.init_barriers();
  if (kPass == Pass::kReverse && blockIdx.x == 0 && threadIdx.x == 0) *params.next_item = 0;
  const bool has_work = __syncthreads_or(tasks.set_up(params, shared.planning)) != 0;
  tasks.admit_relay(params);
  if (!has_work) return;

  if (const int warp = warp_id(); warp < kStateWarps) {
    grow_registers<kConsumerRegisters>();
    // The consumers have nothing else to do until the first step is ready.
    if (kPass != Pass::kReverse && tasks.fills_padding()) {
      fill_uncomputed_outputs(params.problem, blockIdx.x * kStateWarps + warp,
                              gridDim.x * kStateWarps);
    }
    StateConsumer<P, kKeyFrags, kPass, Buffer> consumer(params, shared.buffers, warp);
    tasks.take_each([&](const Task& task) { consumer.find_first_state(task); },
                    [&](const Task& task) { consumer.run_chunks(task); });
  } else {
    shrink_registers<kProducerRegisters>();
    ChunkProducer<P, kKeyFrags, true, kPass == Pass::kReverse> producer(params, shared.buffers,
                                                                        shared.gates, warp);
    tasks.find_each(params, [&](const Task& task) { producer.run(task); });
    producer.drain();
    wait_for_copies<0>();
    cudaGridDependencySynchronize();  // the stream's next work must not overtake the summary kernel
  }
}

struct SummaryWork {
  Pieces pieces;
  TaskSlots<> tasks;
};

// Blocks 2 i and 2 i + 1 find N and M of the same pieces, and so read the same keys together.
template <class P, int kKeyFrags, Pass kPass>
__global__ void __launch_bounds__(kThreads, 1)
    summary_kernel(const __grid_constant__ ScanParams params) {
  static_assert(sizeof(ScanShared<SummaryWork>) <= kSharedMemoryLimit);
  auto& shared = shared_storage<ScanShared<SummaryWork>>();
  prefetch_maps(params);
  shared.init_barriers();
  cudaGridDependencySynchronize();
  // From here on the plan is complete, and the scan may read it without waiting.
  cudaTriggerProgrammaticLaunchCompletion();
  if (!shared.work.pieces.plan(params)) return;
  constexpr int kSpareRegisters = 8;  // since these consumers form no outputs
  const Pieces& pieces = shared.work.pieces;
  TaskSlots<>& tasks = shared.work.tasks;

  if (const int warp = warp_id(); warp < kStateWarps) {
    grow_registers<kConsumerRegisters - kSpareRegisters>();
    StateConsumer<P, kKeyFrags, kPass, Buffer> consumer(params, shared.buffers, warp);
    for (int job = blockIdx.x; job < 2 * pieces.count(); job += gridDim.x) {
      consumer.summarise(tasks.hold(pieces.task(params, job / 2, job % 2 == 1)),
                         params.workspace->summaries()[job / 2]);
    }
  } else {
    shrink_registers<kProducerRegisters + kSpareRegisters>();
    ChunkProducer<P, kKeyFrags, false, kPass == Pass::kReverse> producer(params, shared.buffers,
                                                                         shared.gates, warp);
    for (int job = blockIdx.x; job < 2 * pieces.count(); job += gridDim.x) {
      producer.run(tasks.hold(pieces.task(params, job / 2, job % 2 == 1)));
    }
    wait_for_copies<0>();
  }
}

template <class P, Pass kPass>
void start_summaries(const ScanParams& params, const Launch& launch) {
  with_key_frags<kPass>(params, [&](auto key_frags) {
    start<summary_kernel<P, key_frags, kPass>>(
        {params.teams.blocks(), kThreads, sizeof(ScanShared<SummaryWork>), true}, launch, params);
  });
}

template <class P, Pass kPass>
void start_scan(const ScanParams& params, const Launch& launch) {
  const Grid grid{params.teams.blocks(), kThreads,
                  sizeof(ScanShared<Tasks<kPass == Pass::kForward>>), params.workspace != nullptr};
  with_key_frags<kPass>(params, [&](auto key_frags) {
    start<scan_kernel<P, key_frags, kPass>>(grid, launch, params);
  });
}

}  // namespace gdn::cuda::hopper
