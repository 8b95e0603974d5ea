#pragma once

#include "cuda/primitives/frag16.cuh"

namespace gdn::cuda::portable {

// Where a warp has one number for each key and query of a chunk, the first 16 lanes hold the keys'.
enum Side { kKeys, kQueries, kSides };

__device__ __forceinline__ float from_lane_of(float value, int side, int token) {
  return __shfl_sync(kAllLanes, value, side * kFragSide + token);
}

}  // namespace gdn::cuda::portable
