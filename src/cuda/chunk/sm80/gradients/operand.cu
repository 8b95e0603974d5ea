// Rounds a tensor to planes of bfloat16, laid out as [token, head, plane, column]. Zeros pad
// each row to whole pieces.
#include "cuda/chunk/sm80/gradients/operand.cuh"

#include "cuda/primitives/divisor.hpp"

namespace gdn::cuda::portable {
namespace {

constexpr int kThreads = 128;

struct Params {
  View<4> source;
  bool vectorizable;
  Operand copy;
  int columns;
  int planes;
  int heads;
  Divisor tokens;
  Divisor vectors;  // in a row
};

// A thread block takes one token.
template <class Stored>
__device__ __forceinline__ void round_token(const Params& params) {
  const auto [batch, token] = params.tokens.divide(blockIdx.x);
  const View<4>& copy = params.copy.view;
  for (int i = threadIdx.x; i < params.heads * params.vectors.value(); i += kThreads) {
    const auto [head, vector] = params.vectors.divide(i);
    const GlobalMatrix<Stored> row(params.source, params.source.offset(batch, token, head), 1,
                                   params.columns);
    typename GlobalMatrix<Stored>::template Raw<kVector> raw{};
    row.load(raw, 0, vector * kVector);
    const Floats<kVector> floats = row.widened(raw);
    const auto first = round_pair<Bf16x2>(floats.at[0], floats.at[1]);
    const auto second = round_pair<Bf16x2>(floats.at[2], floats.at[3]);
    auto* target =
        static_cast<uint16_t*>(copy.data) + copy.offset(batch, token, head, vector * kVector);
    *reinterpret_cast<uint2*>(target) = {first.plane[0], second.plane[0]};
    if (params.planes == 2) {
      *reinterpret_cast<uint2*>(target + params.copy.plane_stride) = {first.plane[1],
                                                                      second.plane[1]};
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    round_operand_kernel(const __grid_constant__ Params params) {
  if (!params.vectorizable) return round_token<AnyLayout>(params);
  if (params.source.dtype == DType::kFloat32) return round_token<float>(params);
  if (params.source.dtype == DType::kFloat16) return round_token<__half>(params);
  round_token<__nv_bfloat16>(params);
}

bool needs_copy(const View<4>& view, int planes) {
  return view.present() && (view.dtype != DType::kBFloat16 || planes == 2);
}

int padded(int columns) { return ceil_div(columns, kPiece) * kPiece; }

}  // namespace

size_t operand_bytes(const RuleProblem& p, const View<4>& view, int heads, int columns,
                     int planes) {
  if (view.dtype == DType::kBFloat16 && planes == 1) return 0;
  return sizeof(uint16_t) * p.batch * p.tokens * heads * planes * padded(columns);
}

Operand make_operand(const RuleProblem& p, const View<4>& view, int heads, int columns, int planes,
                     char* workspace, const Launch& launch) {
  if (!view.present()) return {{workspace, DType::kBFloat16}, 0, 0, true};
  if (!needs_copy(view, planes)) {
    return {view, 0, columns, has_whole_pieces(view, view.dtype, columns)};
  }
  const int64_t head = planes * padded(columns);
  const Operand copy{
      {workspace, DType::kBFloat16, {head * heads * p.tokens, head * heads, head, 1}},
      padded(columns),
      padded(columns),
      true};
  start<round_operand_kernel>(
      {int64_t{p.batch} * p.tokens, kThreads}, launch,
      Params{view, is_vectorizable(view, view.dtype, columns), copy, columns, planes, heads,
             Divisor(p.tokens), Divisor(padded(columns) / kVector)});
  return copy;
}

}  // namespace gdn::cuda::portable
