// Folds each list of summaries, Z = Z M + N, and leaves every Z in the place of its N.
//
// Operands are bfloat16, which has float32's range, so value columns stay apart. On the diagonal of
// M, which is what keeps a state, they have two planes, so M needs no special form. Elsewhere they
// have one if the scan's own products are in bfloat16, and else two.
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

template <class P>
struct Shared {
  uint4 z[2][kMostWarps][P::kPlanes][kWarpSize];  // as left operands
};

// What a warp loads at once: its column of up to 128 rows of M. With one plane, that has zero on
// the diagonal. The diagonal and N come with the last rows.
template <class P>
struct Stage {
  Right<P> m[kStageFrags];
  Right<Bf16x2> diagonal;
  Frag16 n;
};

// A piece has kStages stages. A trip to L2 takes as long as a fold, so with only one, the loads run
// two pieces ahead.
template <class P, int kStages>
__device__ __forceinline__ void fold(const Division& division, const Folds& folds, int row) {
  constexpr int kAhead = 2 / kStages;  // stages
  constexpr bool kDiagonalApart = P::kPlanes == 1;
  auto& shared = shared_storage<Shared<P>>();
  const int warp = warp_id();
  const int warps = blockDim.x / kWarpSize;
  const int stride = division.key_frags;
  const int in_piece = (division.key_strips + division.strips) * division.image_frags;
  ImageFrag* const n = image_row(division, folds.first_image, row) + warp;
  const ImageFrag* const m = image_row(division, folds.first_image + division.strips, 0) + warp;

  const auto load = [&](Stage<P>& stage, int piece, int part) {
    if (piece >= folds.count) return;
    const ImageFrag* column = m + piece * in_piece;
#pragma unroll
    for (int i = 0; i < kStageFrags * P::kPlanes; ++i) {
      const int key = part * kStageFrags + i / P::kPlanes, plane = i % P::kPlanes;
      auto& words = stage.m[i / P::kPlanes].plane[plane];
      if (kStages > 1) words[0] = words[1] = words[2] = words[3] = 0;
      load_if(words, &column[key * stride].half[plane][lane_id()],
              key < warps && (!kDiagonalApart || key != warp));
    }
    if (part < kStages - 1) return;
    if constexpr (kDiagonalApart) stage.diagonal = column[warp * stride].load<Right<Bf16x2>>();
    stage.n = n[(piece + 1) * in_piece].load<Frag16>();
  };

  Frag16 z = n->load<Frag16>();
  Stage<P> stages[kAhead] = {};
#pragma unroll
  for (int i = 0; i < kAhead; ++i) load(stages[i], i, 0);
#pragma unroll 1
  for (int first = 0; first < folds.count; first += kAhead) {
    Frag16 sums[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int piece = first + i / kStages, part = i % kStages;
      if (piece >= folds.count) break;
      Stage<P>& stage = stages[i % kAhead];
      auto& operands = shared.z[piece % 2];
      if (part == 0) {
        const Left<P> own = to_left<P>(z);
#pragma unroll
        for (int plane = 0; plane < P::kPlanes; ++plane)
          operands[warp][plane][lane_id()] = {own.plane[plane][0], own.plane[plane][1],
                                              own.plane[plane][2], own.plane[plane][3]};
        __syncthreads();
        sums[0] = sums[1] = {};
      }
#pragma unroll
      for (int j = 0; j < kStageFrags; ++j) {
        // Past the last warp M is zero, and any of this row's operands will do.
        const int key = min(part * kStageFrags + j, warps - 1);
        Left<P> left;
#pragma unroll
        for (int plane = 0; plane < P::kPlanes; ++plane) {
          const uint4 words = operands[key][plane][lane_id()];
          memcpy(left.plane[plane], &words, sizeof words);
        }
        multiply_add(sums[j % 2], left, stage.m[j]);
      }
      if (part == kStages - 1) {
        Frag16 near = stage.n;
        if constexpr (kDiagonalApart) multiply_add(near, to_left<Bf16x2>(z), stage.diagonal);
        z = make_frag([&](int e) { return sums[0].x[e] + sums[1].x[e] + near.x[e]; });
        n[(piece + 1) * in_piece].store(z);
      }
      load(stage, piece + (part + kAhead) / kStages, (part + kAhead) % kStages);
    }
  }
  __syncthreads();
}

template <class P, int kStages>
__global__ void __launch_bounds__(kStages* kStageFrags* kWarpSize, 1)
    fold_kernel(const __grid_constant__ Params params) {
  const Plan& plan = *params.division.plan;
  const int items = plan.fold_count * params.value_frags;
#pragma unroll 1
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const auto [list, row] = divide(item, params.value_frags);
    fold<P, kStages>(params.division, plan.folds[list], row);
  }
}

}  // namespace

void ScanSchedule::start_folds(const RuleProblem& p, const Division& division,
                               const Launch& launch) {
  const int warps = ceil_div(p.key_dim, kFragSide);
  const Params params{division, ceil_div(p.value_dim, kFragSide)};
  const auto start_in = [&]<class P>(P) {
    const Grid grid{division.shape.blocks, warps * kWarpSize, sizeof(Shared<P>)};
    warps <= kStageFrags ? cuda::start<fold_kernel<P, 1>>(grid, launch, params)
                         : cuda::start<fold_kernel<P, 2>>(grid, launch, params);
  };
  division.is_bfloat16 ? start_in(BFloat16{}) : start_in(Bf16x2{});
}

}  // namespace gdn::cuda::portable
