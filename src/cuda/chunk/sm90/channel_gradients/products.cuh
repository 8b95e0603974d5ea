// The sweep's products by wgmma, for which four warps read a matrix once.
#pragma once

#include "cuda/chunk/sm80/channel/sweep/layout.cuh"
#include "cuda/primitives/sm90/tile.cuh"

namespace gdn::cuda::hopper::channel_sweep {

using portable::sweep::Operand16;

struct WarpgroupProducts {
  template <class... Registers>
  __device__ __forceinline__ static void begin(Registers&... registers) {
    wgmma_acquire(registers...);
  }

  template <class... Registers>
  __device__ __forceinline__ static void end(Registers&... registers) {
    wgmma_await<0>(registers...);
  }

  template <bool kTransposed, int N, int kSteps, class Matrix>
  __device__ __forceinline__ static void add(Frag16 (&sum)[N], Operand16 (&a)[kSteps],
                                             const Matrix& b, int first = 0) {
    // The distances between 8 x 8 blocks, along the axis that is summed over and along the other.
    constexpr int kDown = 8 * sizeof(uint4), kAcross = Matrix::kRows * sizeof(uint4);
    constexpr int kInner = kTransposed ? kAcross : kDown, kOuter = kTransposed ? kDown : kAcross;
    const Descriptor<kInner, kOuter, false> matrix(reinterpret_cast<const char*>(&b) +
                                                   2 * first * kOuter);
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      wgmma<true, !kTransposed>(sum, a[step], matrix.at(2 * step * kInner));
    wgmma_commit();
  }
};

}  // namespace gdn::cuda::hopper::channel_sweep
