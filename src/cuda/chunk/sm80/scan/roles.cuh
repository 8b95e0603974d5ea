// What makes a kernel of a scan: its warps' loops over the tasks, and the choice of its instance.
#pragma once

#include "cuda/chunk/sm80/scan/kernel.cuh"
#include "cuda/chunk/sm80/schedule/carried_state.cuh"

namespace gdn::cuda::portable {

// A thread block's whole work. Each role has its own loop, so that what the compiler hoists out of
// one takes no registers from the others.
template <class Scan, bool kReversed, class Params>
__device__ __forceinline__ void run_tasks(const Params& params, const RuleProblem& p) {
  using Pipeline = typename Scan::Pipeline;
  TaskQueue& queue = Pipeline::extra().queue;
  const int warp = warp_id();
  if (warp < kStateWarps) {
    queue.follow([&](const Task& task) {
      Scan(params, task).carry(threadIdx.x / kWarpSize * (Pipeline::kColumns / kStateWarps));
    });
  } else if (warp == kGramWarp) {
    queue.follow([&](const Task& task) { Scan(params, task).gram(); });
  } else if (warp == kScoreWarp) {
    queue.lead<kReversed>(p, params.division,
                          [&](const Task& task) { Scan(params, task).score(); });
  } else {
    queue.follow([&](const Task& task) { Scan(params, task).load(warp == kGateLoader); });
  }
}

// Leaves a warp's transposed outputs in the tile of the chunk's values, for the loader to store.
template <class Element, class Tile, int kTokenFrags, int kRows>
__device__ __forceinline__ void leave_outputs(Tile& tile, const Frag16 (&frags)[kTokenFrags][kRows],
                                              int column) {
#pragma unroll
  for (int i = 0; i < kTokenFrags * kRows; ++i) {
    tile.template store_transposed<Element>(i / kRows * kFragSide, column + i % kRows * kFragSide,
                                            frags[i / kRows][i % kRows]);
  }
}

// Calls function(a null pointer to the instance of Scan for a problem).
template <template <class, int, int> class Scan, class P, class Function>
void with_scan(const RuleProblem& p, const Division& division, Function function) {
  if constexpr (std::is_same_v<P, BFloat16>) {
    if (division.columns > kValueTile)
      return function(static_cast<Scan<P, kWideKeyDim, 2>*>(nullptr));
  }
  with_padded_key_dim(p.key_dim, [&]<int kKeyDim>(std::integral_constant<int, kKeyDim>) {
    function(static_cast<Scan<P, kKeyDim, 1>*>(nullptr));
  });
}

}  // namespace gdn::cuda::portable
