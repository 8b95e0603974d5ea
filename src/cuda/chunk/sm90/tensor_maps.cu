#include "cuda/chunk/sm90/tensor_maps.hpp"

#include <cudaTypedefs.h>

#include <algorithm>
#include <array>
#include <string>

#include "core/error.hpp"
#include "cuda/chunk/sm90/state_image.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/stages/sm90/tensor_maps.hpp"

namespace gdn::cuda::hopper {
namespace {

// TMA cannot broadcast or go backwards. An axis of length one has stride zero, and needs neither.
bool suits_tma(const View<4>& view, const std::array<int, 3>& lengths) {
  constexpr int64_t kStrideLimit = int64_t{1} << 38;
  bool suits = has_aligned_rows(view, 16);
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t stride = view.stride[axis];
    suits = suits && (lengths[axis] <= 1 || (stride > 0 && stride < kStrideLimit));
  }
  return suits;
}

cuuint64_t stride_bytes(const View<4>& view, int axis) {
  return std::max<cuuint64_t>(view.stride[axis] * size_of(view.dtype), 16);
}

CUtensorMapDataType element_type(const View<4>& view) {
  return view.dtype == DType::kFloat32 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                       : CU_TENSOR_MAP_DATA_TYPE_UINT16;
}

CUtensorMap encode(CUtensorMapDataType type, void* origin, const std::array<int, 5>& lengths,
                   const std::array<cuuint64_t, 4>& strides, const std::array<cuuint32_t, 5>& box,
                   CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B) {
  static const auto encode_tiled = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(
      driver_function("cuTensorMapEncodeTiled"));
  std::array<cuuint64_t, 5> wide_lengths;
  std::ranges::copy(lengths, wide_lengths.begin());
  const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult result =
      encode_tiled(&map, type, 5, origin, wide_lengths.data(), strides.data(), box.data(), steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw Error(GDN_RUNTIME_ERROR,
                "encoding a tensor map failed with code " + std::to_string(result));
  }
  return map;
}

struct OrientedStates {
  View<4> view;  // [slot, head, outer, inner]
  int outer;
  int inner;
};

OrientedStates orient(View<4> view, const RuleProblem& p, bool keys_inner) {
  if (!keys_inner) return {view, p.key_dim, p.value_dim};
  std::swap(view.stride[2], view.stride[3]);
  return {view, p.value_dim, p.key_dim};
}

}  // namespace

bool tokens_suit_tma(const View<4>& view, const RuleProblem& p, int heads) {
  return suits_tma(view, {p.batch, p.tokens, heads}) && view.stride[1] < int64_t{1} << 32;
}

CUtensorMap map_tokens(const View<4>& view, const RuleProblem& p, int heads, int columns) {
  return map_tokens(view, p, heads, columns, {kTileSide, kChunk, true});
}

CUtensorMap map_tokens(const View<4>& view, const RuleProblem& p, int heads, int columns,
                       const TokenBox& box) {
  const cuuint64_t token = stride_bytes(view, 1);
  const bool packed = p.cu_seqlens.present();
  const cuuint64_t rewind = (cuuint64_t{1} << 34) - token;  // times kPackedRows, it wraps round
  return encode(element_type(view), view.data,
                {columns, packed ? kPackedRows : p.tokens, heads, packed ? p.tokens + 1 : 1,
                 packed ? kPackedRows + 1 : p.batch},
                {token, stride_bytes(view, 2), token, packed ? rewind : stride_bytes(view, 0)},
                {box.columns, box.tokens, 1, 1, 1},
                box.swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE);
}

bool states_suit_tma(const View<4>& view, const RuleProblem& p, int slots, bool keys_inner) {
  const auto [oriented, outer, inner] = orient(view, p, keys_inner);
  return inner * size_of(view.dtype) % 16 == 0 &&
         suits_tma(oriented, {slots, p.value_heads, outer});
}

CUtensorMap map_states(const View<4>& view, const RuleProblem& p, int slots, bool keys_inner) {
  const auto [oriented, outer, inner] = orient(view, p, keys_inner);
  const cuuint32_t width = kSwizzledRowBytes / size_of(view.dtype);
  return encode(
      element_type(view), view.data, {inner, outer, p.value_heads, slots, 1},
      {stride_bytes(oriented, 2), stride_bytes(oriented, 1), stride_bytes(oriented, 0), 16},
      {width, kTileSide, 1, 1, 1});
}

bool tokens_suit_tma(const View<4>& view, const StageShape& shape) {
  return suits_tma(view, {shape.batch, shape.tokens, shape.heads});
}

CUtensorMap map_floats(const View<4>& view, const StageShape& shape, int columns, int box_columns) {
  const bool swizzled = box_columns * sizeof(float) == kSwizzledRowBytes;
  return encode(CU_TENSOR_MAP_DATA_TYPE_UINT32, view.data,
                {columns, shape.tokens, shape.heads, shape.batch, 1},
                {stride_bytes(view, 1), stride_bytes(view, 2), stride_bytes(view, 0), 16},
                {static_cast<cuuint32_t>(box_columns), kChunk, 1, 1, 1},
                swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE);
}

CUtensorMap map_fragments(const SegmentMatrices& m, int segments, int box_columns) {
  constexpr int kElements = kFragSide * kFragSide;
  return encode(CU_TENSOR_MAP_DATA_TYPE_UINT16, m.data,
                {kElements, m.columns, m.rows, m.heads, segments},
                {kFragmentBytes, m.row_bytes(), m.row_bytes() * m.rows, m.bytes(1)},
                {kElements, static_cast<cuuint32_t>(box_columns), kUnitValues / kFragSide, 1, 1},
                CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace gdn::cuda::hopper
