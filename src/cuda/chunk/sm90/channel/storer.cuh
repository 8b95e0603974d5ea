// The warps that empty a buffer, into o or into a ring; see kernel.cuh. They take alternate steps.
#pragma once

#include "cuda/chunk/sm90/channel/ring.cuh"

namespace gdn::cuda::hopper::channel {

__device__ __forceinline__ void store_outputs(const Params& params, Step step) {
  const Job& job = step.slot().job;
  publish_to_async_units();  // for the consumers, whose step it would lengthen
  Coordinates at = values_at(params.problem, job);
#pragma unroll 1
  for (int i = 0; i < job.chain.consumers; ++i, at.at[0] += kTileSide)
    store_box(params.o, at, from_half(&step.buffer().values, i), kEvictFirst);
}

__device__ __forceinline__ void run_storer(const Params& params, uint32_t index) {
#pragma unroll 1
  for (Step step{index};; step.number += kStorers) {
    StepSlot& slot = step.slot();
    slot.done.wait(step.parity());
    const Job::Kind kind = slot.job.kind;
    if (kind == Job::kStop) return;
    const Ring ring(params, slot.job.ring);
    const int position = slot.job.position;
    bool gives = kind == Job::kGive;
    if (gives && (__any_sync(kAllLanes, shared().has_given_up) || !ring.await_place(position))) {
      shared().has_given_up = true;
      gives = false;
    }
    in_one_lane([&] {
      if (gives) ring.start_giving(position, step.buffer());
      if (kind != Job::kGive && params.problem.o.present()) store_outputs(params, step);
      wait_until_stores_have_read();
      slot.free.arrive();
      if (gives) ring.finish_giving(position);
    });
  }
}

}  // namespace gdn::cuda::hopper::channel
