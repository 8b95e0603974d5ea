// Folds each list of summaries, Z = Z M + N, and leaves every Z in the place of its N.
//
// Products are Bf16x2 whatever the inputs are. That has float32's range, so value columns stay
// apart, and M needs no special form to keep a state, or to erase it. A scan in bfloat16 reads M's
// low plane only near the diagonal, which is what keeps a state.
//
// A block takes 16 value columns through one list at a time. Each warp has 16 keys of the result,
// and they exchange Z through shared memory.
#include "cuda/chunk/sm80/schedule/workspace.cuh"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda::portable {
namespace {

constexpr int kMostWarps = 256 / kFragSide;
constexpr int kStageFrags = 8;

struct Params {
  Division division;
  int value_frags;
};

struct Shared {
  ImageFrag z[2][kMostWarps];  // as left operands
};

// What a warp loads at once: its column of up to 128 rows of M, and with the last rows its N.
struct Stage {
  Right<Bf16x2> m[kStageFrags];
  Frag16 n;
};

// A piece has kStages stages. A trip to L2 takes as long as a fold, so with only one, the loads run
// two pieces ahead.
template <int kStages>
__device__ __forceinline__ void fold(const Division& division, const Folds& folds, int row) {
  constexpr int kAhead = 2 / kStages;  // stages
  Shared& shared = shared_storage<Shared>();
  const int warp = warp_id();
  const int warps = blockDim.x / kWarpSize;
  const int stride = division.key_frags;
  const int in_piece = (division.key_strips + division.strips) * division.image_frags;
  ImageFrag* const n = image_row(division, folds.first_image, row) + warp;
  const ImageFrag* const m = image_row(division, folds.first_image + division.strips, 0) + warp;

  const auto load = [&](Stage& stage, int piece, int part) {
    if (piece >= folds.count) return;
#pragma unroll
    for (int j = 0; j < kStageFrags; ++j) {
      const int key = part * kStageFrags + j;
      const auto& planes = m[piece * in_piece + key * stride].half;
      const bool has_low = key < warps && (!division.is_bfloat16 || key == warp);
      load_if(stage.m[j].plane[0], &planes[0][lane_id()], key < warps);
      load_if(stage.m[j].plane[1], &planes[1][lane_id()], has_low);
    }
    if (part == kStages - 1) stage.n = n[(piece + 1) * in_piece].load<Frag16>();
  };

  Frag16 z = n->load<Frag16>();
  Stage stages[kAhead] = {};
#pragma unroll
  for (int i = 0; i < kAhead; ++i) load(stages[i], i, 0);
#pragma unroll 1
  for (int first = 0; first < folds.count; first += kAhead) {
    Frag16 sums[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int piece = first + i / kStages, part = i % kStages;
      if (piece >= folds.count) break;
      Stage& stage = stages[i % kAhead];
      ImageFrag* operands = shared.z[piece % 2];
      if (part == 0) {
        operands[warp].store(to_left<Bf16x2>(z));
        __syncthreads();
        sums[0] = sums[1] = {};
      }
#pragma unroll
      for (int j = 0; j < kStageFrags; ++j) {
        if (const int key = part * kStageFrags + j; key < warps)
          multiply_add(sums[j % 2], operands[key].load<Left<Bf16x2>>(), stage.m[j]);
      }
      if (part == kStages - 1) {
        z = make_frag([&](int e) { return sums[0].x[e] + sums[1].x[e] + stage.n.x[e]; });
        n[(piece + 1) * in_piece].store(z);
      }
      load(stage, piece + (part + kAhead) / kStages, (part + kAhead) % kStages);
    }
  }
  __syncthreads();
}

template <int kStages>
__global__ void __launch_bounds__(kStages* kStageFrags* kWarpSize, 1)
    fold_kernel(const __grid_constant__ Params params) {
  const Plan& plan = *params.division.plan;
  const int items = plan.fold_count * params.value_frags;
#pragma unroll 1
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const auto [list, row] = divide(item, params.value_frags);
    fold<kStages>(params.division, plan.folds[list], row);
  }
}

}  // namespace

void ScanSchedule::start_folds(const RuleProblem& p, const Division& division,
                               const Launch& launch) {
  const int warps = ceil_div(p.key_dim, kFragSide);
  const Grid grid{division.shape.blocks, warps * kWarpSize, sizeof(Shared)};
  const Params params{division, ceil_div(p.value_dim, kFragSide)};
  warps <= kStageFrags ? cuda::start<fold_kernel<1>>(grid, launch, params)
                       : cuda::start<fold_kernel<2>>(grid, launch, params);
}

}  // namespace gdn::cuda::portable
