// (I - N)^-1 for a strictly lower triangular 16 x 16 block N, in one warp's registers.
//
// The inverses of two neighbouring diagonal blocks merge through X21 = X22 N21 X11, from 2 x 2 up.
// Every intermediate is a piece of the inverse, so it stays bounded on repeated keys, where the
// powers in I + N + N^2 + ... grow binomially.
#pragma once

#include "cuda/common/block.cuh"

namespace gdn::cuda {

// 16-bit inputs are inverted in float16 whatever their type: the entries are of order one, and
// bfloat16's three fewer bits show on nearly parallel keys.
template <class P>
using InversePrecision = std::conditional_t<P::kPlanes == 1, Float16, P>;

namespace inverse_detail {

// Two 8 x 8 matrices, one above the other: x[0], x[1] and x[2], x[3].
struct Stacked {
  float x[4];
};

// sum += a b, for the upper and the lower matrix separately.
template <class P>
__device__ __forceinline__ void multiply_add_each(Stacked& sum, const Stacked& a, const Stacked& b) {
  const Rounded<P> left[2] = {round_pair<P>(a.x[0], a.x[1]), round_pair<P>(a.x[2], a.x[3])};
  const Rounded<P> right[2] = {round_pair<P>(b.x[0], b.x[1]), round_pair<P>(b.x[2], b.x[3])};
#pragma unroll
  for (int j = 0; j < P::kPlanes; ++j) {
    const uint32_t upper = transpose_matrix(right[0].plane[j]);
    const uint32_t lower = transpose_matrix(right[1].plane[j]);
#pragma unroll
    for (int i = 0; i + j < P::kPlanes; ++i) {
      const uint32_t diagonal[4] = {left[0].plane[i], 0, 0, left[1].plane[i]};
      mma<typename P::Element>(sum.x, diagonal, upper, lower);
    }
  }
}

// The entries of n that join diagonal blocks of `size` into blocks of twice that.
__device__ __forceinline__ Stacked joining(const Stacked& n, int size) {
  Stacked kept;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = row_of(0) / size;
    kept.x[i] = row % 2 == 1 && column_of(i) / size == row - 1 ? n.x[i] : 0.0F;
  }
  return kept;
}

}  // namespace inverse_detail

// Entries of n on and above the diagonal are ignored.
template <class P>
__device__ __forceinline__ Block invert_unit_lower(const Block& n) {
  using namespace inverse_detail;
  const Stacked quarters{{n.x[0], n.x[1], n.x[6], n.x[7]}};
  Stacked x = joining(quarters, 1);
#pragma unroll
  for (int i = 0; i < 4; ++i) x.x[i] = row_of(0) == column_of(i) ? 1.0F : x.x[i];

#pragma unroll
  for (int size = 2; size <= 4; size *= 2) {
    Stacked partial{};
    multiply_add_each<P>(partial, x, joining(quarters, size));
    multiply_add_each<P>(x, partial, x);
  }

  Stacked partial{};
  Stacked corner{};
  multiply_add_each<P>(partial, {{0, 0, x.x[2], x.x[3]}}, {{0, 0, n.x[2], n.x[3]}});
  multiply_add_each<P>(corner, {{0, 0, partial.x[2], partial.x[3]}}, {{0, 0, x.x[0], x.x[1]}});
  return {{x.x[0], x.x[1], corner.x[2], corner.x[3], 0, 0, x.x[2], x.x[3]}};
}

}  // namespace gdn::cuda
