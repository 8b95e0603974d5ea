// The shared memory of chunk_fwd_h.cu, and the two warps that fill it.
#pragma once

#include "cuda/stages/sm90/kernel.cuh"

namespace gdn::cuda::hopper::states {

inline constexpr int kTeams = 2;  // warpgroups in each of the two roles
inline constexpr int kThreads = (1 + 2 * kTeams) * kWarpgroupThreads;
inline constexpr int kBoxColumns = kSwizzledRowBytes / sizeof(float);

// Named barriers. The last two have one for each team that may wait.
enum Meeting { kBarriersReady, kStateReady, kValuesReady = kStateReady + kTeams };
inline constexpr int kWorkingThreads = kThreads - 2 * kWarpSize;

// The two rings. That of the weights also brings u and the gates.
enum Ring { kWeights, kKeys };

struct Params : portable::StageParams<ChunkStateProblem> {
  CUtensorMap w_map, k_map, u_map;
};

// 32 columns of a chunk. Piece p of row r is stored in place p xor (r % 8).
struct FloatBox {
  float4 piece[kChunk][8];
};

// For up to kKeyDim keys, and a slice of kSliceColumns values.
template <int kKeyDim, int kSliceColumns>
struct Shared {
  static constexpr int kColumns = kSliceColumns;
  static constexpr int kBoxes = kKeyDim / kBoxColumns;
  static constexpr int kKeyFrags = kKeyDim / kFragSide;
  static constexpr int kStages = kKeyDim == kTileSide ? 4 : 3;
  // The state teams take half the keys each, or else turns.
  static constexpr int kStateTurns = kKeyDim == kTileSide ? kTeams : 1;
  static constexpr int kMeeting = (1 + kTeams / kStateTurns) * kWarpgroupThreads;

  // A lane's neighbouring columns in one row of the slice.
  struct alignas(kColumns) Run : Floats<kColumns / 4> {};
  // 16 rows of a right operand: the high plane's columns, and then the low plane's.
  using Operand = PackedFrag[kColumns / 8];

  FloatBox boxes[2][kStages][kBoxes];
  Run u[kStages][kChunk][4];
  Operand h[kKeyFrags];
  Operand v[kTileFrags];            // v_new exp(c_last - c)
  Run state[2][kWarpgroupThreads];  // h in float32, from one state team to the other
  float g[kStages][kChunk];
  float decay[2 * kTeams];  // exp(c_last) of the latest chunks
  Barrier full[2][kStages], empty[2][kStages];
};

// TMA is far slower on rows that start inside a sector of 32 bytes, as every other head's do if K
// is 100. Their boxes then start this many columns early. TMA fills those with zeros, so they act
// as keys that are not stored.
template <class Shared>
__device__ __forceinline__ int leading_zeros(const Params& p, const portable::Slice& slice) {
  constexpr int kSector = 32 / sizeof(float);
  const auto first = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(p.k.data) / sizeof(float) +
                                           p.k.offset(slice.batch, 0, slice.head));
  const int zeros = first % kSector;
  return p.shape.key_dim + zeros <= Shared::kKeyFrags * kFragSide ? zeros : 0;
}

// A chunk's place in a ring.
template <int kStages>
struct Cursor {
  int stage;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(int chunks) {
    stage += chunks;
    if (stage < kStages) return;
    stage -= kStages;
    parity ^= 1;
  }
};

// Called by a whole warp once it has read its part of a stage. Without the fence, a load that is
// still queued could see the next copy.
__device__ __forceinline__ void release(Barrier& empty) {
  publish_to_async_units();
  __syncwarp();
  if (lane_id() == 0) empty.arrive();
}

__device__ __forceinline__ void copy_float(float& target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&target)),
               "l"(source)
               : "memory");
}

__device__ __forceinline__ void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// The first chunk's w is skipped, since h is zero there. So are the last chunk's k and gates, since
// the state after it is not an output.
template <class Shared>
__device__ __forceinline__ void copier(const Params& p, const portable::Slice& slice,
                                       Shared& shared, Ring ring) {
  const bool of_keys = ring == kKeys;
  const CUtensorMap& map = of_keys ? p.k_map : p.w_map;
  if (is_elected()) {
    if (!of_keys) prefetch_map(p.u_map);
    prefetch_map(map);
#pragma unroll
    for (int i = 0; i < Shared::kStages; ++i) {
      shared.full[ring][i].init(of_keys ? 1 : 1 + kWarpSize);
      shared.empty[ring][i].init(kWarpgroupWarps * (of_keys ? kTeams / Shared::kStateTurns : 1));
    }
    publish_to_async_units();
  }
  __syncwarp();
  barrier_arrive(kBarriersReady, kWorkingThreads);

  const int chunks = p.chunks.value();
  const float* g =
      static_cast<const float*>(p.g.data) + p.g.offset(slice.batch, lane_id(), slice.head);
  const int first_key = -leading_zeros<Shared>(p, slice);
  Cursor<Shared::kStages> cursor{0};
#pragma unroll 1
  for (int chunk = 0; chunk < chunks - of_keys; ++chunk, cursor.advance(1)) {
    const auto at = [&](int column) {
      return Coordinates{{column, chunk * kChunk, slice.head, slice.batch, 0}};
    };
    Barrier& full = shared.full[ring][cursor.stage];
    shared.empty[ring][cursor.stage].wait(cursor.parity ^ 1);
    if (is_elected()) {
      const bool has_boxes = of_keys || chunk > 0;
      full.arrive_expecting((has_boxes ? sizeof(shared.boxes[0][0]) : 0) +
                            (of_keys ? 0 : sizeof(shared.u[0])));
      if (!of_keys) load_box(shared.u[cursor.stage], p.u_map, at(slice.column), full);
      if (has_boxes) {
#pragma unroll
        for (int b = 0; b < Shared::kBoxes; ++b)
          load_box(&shared.boxes[ring][cursor.stage][b], map, at(first_key + b * kBoxColumns),
                   full);
      }
    }
    if (of_keys) continue;
    if (chunk + 1 < chunks) {
#pragma unroll
      for (int first = 0; first < kChunk; first += kWarpSize, g += kWarpSize * p.g.stride[1])
        copy_float(shared.g[cursor.stage][first + lane_id()], g);
    }
    arrive_after_copies(full);
  }
  commit_copies();
  wait_for_copies<0>();
}

}  // namespace gdn::cuda::hopper::states
