// Hopper's gradient kernel for channel gates: the sweep of sm80/channel/sweep/chunks.cuh, with
// wgmma for its products and with every copy left to other warps.
//
// A block is persistent, and waits for no other. Two *worker* warpgroups have 64 channels each.
// Four single warps help: the *scheduler* posts jobs with their tokens' factors, the *copier* fills
// the stages with dO, X and E, the *loader* fills the slots with k, q, the gates and S, and the
// *storer* sends on the gradients that the workers leave in their place.
//
//   barrier          arrivals         waits          guards
//   ready            scheduler        everyone else  a posted job
//   free             everyone else    scheduler      the same
//   stage_full[i]    copier           workers        stage i
//   stage_empty[i]   workers          copier         the same
//   full[i]          loader (bytes)   workers        slot i
//   written[i]       workers          storer         its gradients; the next state is in registers
//   empty[i]         storer           loader         slot i
//   scores_stored    workers          workers        F and H
//   scores_read      workers          workers        the same
#include "cuda/chunk/sm90/channel_gradients/kernel.hpp"

#include <algorithm>

#include "cuda/chunk/sm90/channel_gradients/helper_warps.cuh"
#include "cuda/chunk/sm90/channel_gradients/worker.cuh"

namespace gdn::cuda::hopper {
namespace channel_sweep {
namespace {

constexpr int kBlockThreads = kThreads + kHelperWarps * kWarpSize;
constexpr int kWorkerRegisters = 232;
constexpr int kHelperRegisters = 40;

__device__ __forceinline__ void init_barriers(Shared& shared) {
  if (threadIdx.x < kSlots) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(1);
  }
  if (threadIdx.x < kChunks) shared.written[threadIdx.x].init(kThreads);
  if (threadIdx.x < 2) {
    shared.jobs[threadIdx.x].ready.init(kWarpSize);
    shared.jobs[threadIdx.x].free.init(kThreads + 2 * kWarpSize + 1);
    shared.stage_full[threadIdx.x].init(kWarpSize);
    shared.stage_empty[threadIdx.x].init(kThreads);
    (threadIdx.x == 0 ? shared.scores_stored : shared.scores_read).init(kThreads);
  }
  publish_to_async_units();
  __syncthreads();
}

template <class Helper>
__device__ __forceinline__ void help(const Params& params, Shared& shared) {
  Helper helper(params, shared);
  for_each_job(shared, [&](const PostedJob& posted) { helper.run_job(posted.job); });
}

__global__ void __launch_bounds__(kBlockThreads, 1)
    channel_sweep_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_storage<Shared>();
  init_barriers(shared);
  const int warp = warp_id();
  if (warp < kWarps) {
    grow_registers<kWorkerRegisters>();
    Worker worker(params, shared, warp);
    for_each_job(shared, [&](const PostedJob& posted) { worker.run_job(posted); });
  } else {
    shrink_registers<kHelperRegisters>();
    if (warp == kWarps) {
      post_jobs(params, shared);
    } else if (warp == kWarps + 1) {
      help<StageCopier>(params, shared);
    } else if (warp == kWarps + 2) {
      help<Storer>(params, shared);
    } else if (is_elected()) {
      help<Loader>(params, shared);
    }
  }
}

}  // namespace
}  // namespace channel_sweep

// Bulk copies move 16 bytes at a time.
bool suits_channel_sweep(const ChannelBackwardProblem& problem) {
  return portable::suits_sweep(problem, 8);
}

void start_channel_sweep(const portable::ChannelBackwardParams& backward, const Launch& launch) {
  using namespace channel_sweep;
  const Params params(backward);
  const int blocks = std::min(params.tasks, multiprocessors(launch.device));
  start<channel_sweep_kernel>({blocks, kBlockThreads, sizeof(Shared)}, launch, params);
}

}  // namespace gdn::cuda::hopper
