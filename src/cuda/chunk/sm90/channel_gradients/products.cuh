// The sweep's products by wgmma, for which four warps read a matrix once.
#pragma once

#include "cuda/chunk/sm80/channel/sweep/layout.cuh"
#include "cuda/primitives/sm90/tile.cuh"

namespace gdn::cuda::hopper::channel_sweep {

using portable::sweep::Operand16;

#define GDN_FRAG(f)                                                                   \
  "+f"(f.x[0]), "+f"(f.x[1]), "+f"(f.x[2]), "+f"(f.x[3]), "+f"(f.x[4]), "+f"(f.x[5]), \
      "+f"(f.x[6]), "+f"(f.x[7])
#define GDN_INPUTS                                                                        \
  "r"(a.plane[0][0]), "r"(a.plane[0][1]), "r"(a.plane[0][2]), "r"(a.plane[0][3]), "l"(b), \
      "n"(int{kOverRows})

// wgmma() for sums of 16 and 32 columns too.
template <bool kOverRows, int N>
__device__ __forceinline__ void narrow_wgmma(Frag16 (&d)[N], const Operand16& a, uint64_t b) {
  if constexpr (N == 1) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, 1, 1, 1, %13;"
        : GDN_FRAG(d[0])
        : GDN_INPUTS);
  } else if constexpr (N == 2) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
        "{%16, %17, %18, %19}, %20, 1, 1, 1, %21;"
        : GDN_FRAG(d[0]), GDN_FRAG(d[1])
        : GDN_INPUTS);
  } else {
    wgmma<true, kOverRows>(d, a, b);
  }
}

#undef GDN_INPUTS
#undef GDN_FRAG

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
      narrow_wgmma<!kTransposed>(sum, a[step], matrix.at(2 * step * kInner));
    wgmma_commit();
  }
};

}  // namespace gdn::cuda::hopper::channel_sweep
