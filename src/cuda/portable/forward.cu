#include "cuda/portable/forward.hpp"

#include "cuda/backends.hpp"
#include "cuda/portable/global_matrix.cuh"

namespace gdn::cuda::portable {

void run(const ForwardProblem& p, const Launch& launch) {
  // 16-bit operands are exact only if q, k and v all have that type.
  const DType dtype =
      p.k.dtype == p.q.dtype && p.v.dtype == p.q.dtype ? p.q.dtype : DType::kFloat32;
  const auto in_whole_pieces = [&](const View<4>& view, int columns) {
    return is_vectorizable(view, dtype, columns) && has_aligned_rows(view, 16) &&
           columns * size_of(dtype) % 16 == 0;
  };
  const ForwardParams params{
      p, in_whole_pieces(p.q, p.key_dim) && in_whole_pieces(p.k, p.key_dim) &&
             in_whole_pieces(p.v, p.value_dim) && in_whole_pieces(p.o, p.value_dim)};
  if (dtype == DType::kBFloat16) return forward_bfloat16(params, launch);
  if (dtype == DType::kFloat16) return forward_float16(params, launch);
  forward_split(params, launch);
}

}  // namespace gdn::cuda::portable
