// The host side of the Hopper forward pass.
#include <cudaTypedefs.h>

#include <algorithm>
#include <string>

#include "core/error.hpp"
#include "cuda/backends.hpp"
#include "cuda/common/launch.hpp"
#include "cuda/hopper/params.hpp"

namespace gdn::cuda::hopper {
namespace {

// A stride of zero stands for an axis of length one; TMA cannot broadcast along any other.
bool suits_tma(const View<4>& view, const ForwardProblem& p, int heads) {
  constexpr int64_t kStrideLimit = int64_t{1} << 39;
  const int lengths[3] = {p.batch, p.tokens, heads};
  bool suits = has_aligned_rows(view, 16);
  for (int axis = 0; axis < 3; ++axis) {
    suits = suits && (lengths[axis] <= 1 || (view.stride[axis] > 0 && view.stride[axis] < kStrideLimit));
  }
  return suits;
}

CUtensorMap make_map(const View<4>& view, const ForwardProblem& p, int heads, int columns) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding the driver's tensor map encoder");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const auto bytes = [&](int axis) { return std::max<cuuint64_t>(2 * view.stride[axis], 16); };
  const auto length = [](int count) { return static_cast<cuuint64_t>(count); };
  const cuuint64_t lengths[5] = {length(columns), kChunk, length(heads), length(p.tokens + 1),
                                 length(p.batch)};
  const cuuint64_t strides[4] = {bytes(1), bytes(2), bytes(1), bytes(0)};
  const cuuint32_t box[5] = {kTileSide, kChunk, 1, 1, 1};
  const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  void* origin = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(view.data) - kChunk * bytes(1));
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, origin, lengths, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw Error(GDN_RUNTIME_ERROR, "encoding a tensor map failed with code " + std::to_string(result));
  }
  return map;
}

Teams form_teams(const ForwardProblem& p, int blocks) {
  const int units_in_head = ceil_div(p.value_dim, kUnitValues);
  const int siblings = p.value_heads / p.key_heads * units_in_head;
  int size = 4;
  while (siblings % size != 0) --size;
  return {std::max(blocks / size, 1), size, p.value_heads * units_in_head / size, units_in_head};
}

// Whether any lengths that fit these shapes would be worth splitting.
bool may_split(const ForwardProblem& p) {
  if (p.batch_invariant || p.sequences == 0) return false;
  const int width = ceil_div(p.tokens, kChunk) + kChainCost;
  if (p.cu_seqlens.present()) return splitting_pays(kShortestStretch, width);
  const Teams teams = form_teams(p, kMaxBlocks);
  const int chains = p.sequences * teams.chains_in_sequence;
  return splitting_pays(std::max(chains * width / teams.count, kShortestStretch),
                        ceil_div(chains, teams.count) * width);
}

}  // namespace

const char* declines(const ForwardProblem& p, int device) {
  if (compute_capability(device) != 90) return "it needs compute capability 9.0";
  if (p.q.dtype == DType::kFloat32 || p.k.dtype != p.q.dtype || p.v.dtype != p.q.dtype) {
    return "it needs q, k and v all bfloat16 or all float16";
  }
  if (p.key_dim > kMaxKeyDim) return "it needs K of at most 128";
  if (p.value_dim % 8 != 0) return "it needs V to be a multiple of 8";
  if (p.batch > 0 && p.tokens > 0 && !suits_tma(p.o, p, p.value_heads)) {
    return "it needs the rows of o contiguous and aligned to 16 bytes";
  }
  return nullptr;
}

size_t workspace_bytes(const ForwardProblem& p) { return may_split(p) ? sizeof(Workspace) : 0; }

void run(const ForwardProblem& p, const Launch& launch) {
  ForwardParams params{};
  params.problem = p;
  params.teams = form_teams(p, std::min(multiprocessors(launch.device), kMaxBlocks));
  if (p.tokens > 0) {
    params.aligned_inputs = suits_tma(p.q, p, p.key_heads) && suits_tma(p.k, p, p.key_heads) &&
                            suits_tma(p.v, p, p.value_heads);
    params.o = make_map(p.o, p, p.value_heads, p.value_dim);
  }
  if (params.aligned_inputs) {
    params.q = make_map(p.q, p, p.key_heads, p.key_dim);
    params.k = make_map(p.k, p, p.key_heads, p.key_dim);
    params.v = make_map(p.v, p, p.value_heads, p.value_dim);
  }
  if (may_split(p)) {
    params.workspace = static_cast<Workspace*>(launch.workspace);
    start_plan(params, launch);
  }
  if (p.q.dtype == DType::kFloat16) return start_recurrence<Float16>(params, launch);
  start_recurrence<BFloat16>(params, launch);
}

}  // namespace gdn::cuda::hopper
