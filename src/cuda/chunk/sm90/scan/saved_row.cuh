// Where a consumer's warp leaves a state or residuals for the gradient kernel.
#pragma once

#include "cuda/chunk/sm90/scan/pipeline.cuh"

namespace gdn::cuda::hopper {

// One row of fragments of a segment's matrix.
//
// A multiprocessor stores only 32 bytes a cycle, and a warp that offers more waits. So the
// consumers store an operand piecemeal, between the steps of the products that read it. L2 drops it
// first, and keeps the keys and the rings.
class SavedRow {
 public:
  // In the segment that holds the chunk at `place`.
  __device__ __forceinline__ SavedRow(const SegmentMatrices& matrices, const ChunkSource& source,
                                      int place, int warp, int first_column, bool is_wanted) {
    const int index = source.unit.first_value / kFragSide + warp;
    char* row = matrices.row(source.first_segment + place / 2, source.unit.head, index);
    words_ = reinterpret_cast<PackedFrag*>(row)[first_column].quarter[0] + lane_id();
    columns_ = is_wanted && index < matrices.rows ? matrices.columns : 0;
  }

  template <class P>
  __device__ __forceinline__ void store(int j, const Left<P>& frag) const {
    const uint32_t(&words)[4] = frag.plane[0];
    asm volatile(
        "{ .reg .pred p;\n"
        "setp.gt.s32 p, %1, %2;\n"
        "@p st.global.cs.b32 [%0], %3;\n"
        "@p st.global.cs.b32 [%0 + 128], %4;\n"
        "@p st.global.cs.b32 [%0 + 256], %5;\n"
        "@p st.global.cs.b32 [%0 + 384], %6; }" ::"l"(words_ + j * 4 * kWarpSize),
        "r"(columns_), "r"(j), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    __syncwarp();  // or ptxas gathers the stores again
  }

  // For a matrix of residuals, which has all its columns.
  template <class P>
  __device__ __forceinline__ void store_two(int first, const Left<P>* frags) const {
    if (columns_ == 0) return;
#pragma unroll
    for (int i = 4 * first; i < 4 * first + 8; ++i)
      __stcs(words_ + i * kWarpSize, frags[i / 4].plane[0][i % 4]);
  }

  // All at once, from float32.
  template <int N>
  __device__ __forceinline__ void store(const Frag16 (&frags)[N],
                                        const AlongRows<float>& factor) const {
    if (columns_ == 0) return;
#pragma unroll
    for (int j = 0; j < N; ++j) store(j, to_left<BFloat16>(scaled_rows(frags[j], factor)));
  }

 private:
  uint32_t* words_;  // this lane's first
  int columns_;
};

}  // namespace gdn::cuda::hopper
