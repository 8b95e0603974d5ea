// How the sweep of chunks.cuh holds a chunk in registers and in shared memory.
//
// Lane 4 g + t of a warp has two channels of the chunk's *run* t, its tokens 8 t to 8 t + 7. Tensor
// cores give that lane the columns 2 t and 2 t + 1 of every eight, so matrices hold token
// 8 t + 2 j + e in *place* 8 j + 2 t + e. A product then leaves each lane with its own run.
#pragma once

#include "cuda/chunk/sm80/channel/backward.cuh"
#include "cuda/chunk/sm80/channel/column.cuh"

namespace gdn::cuda::portable::sweep {

inline constexpr int kHeadSize = 128;  // the most keys and values
inline constexpr int kHeadFrags = kHeadSize / kFragSide;
inline constexpr int kWarps = kHeadFrags;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kRun = 8;
inline constexpr int kRuns = 4;
inline constexpr int kTokens = kRuns * kRun;  // of a chunk
inline constexpr int kTokenFrags = kTokens / kFragSide;
inline constexpr int kChunks = kSegment / kTokens;

using Run = Floats<kRun>;
using Operand16 = Left<BFloat16>;
using StateSums = Frag16[kHeadFrags];
using StateOperand = Operand16[kHeadFrags];
// For each of a lane's two channels.
using Runs = Run[2];
using Columns = ChannelColumn<kRun>[2];
using Gradients = ColumnGradients<kRun>[2];

__device__ __forceinline__ int own_run() { return lane_id() % kRuns; }

__device__ __forceinline__ int place_of(uint32_t token) {
  return token % kRun / 2 * 8 + token / kRun * 2 + token % 2;
}

// In fragments with a row for each channel, the lane's channel and token of element e.
__device__ __forceinline__ constexpr int channel_of(int e) { return e / 2 % 2; }
__device__ __forceinline__ constexpr int token_of(int frag, int e) {
  return 4 * frag + e / 4 * 2 + e % 2;
}

// A matrix of bfloat16, as strips of eight columns. Both ldmatrix and wgmma can read it either way
// round. Fragments are named by their row and column, in fragments.
template <int kRowCount, int kColumns>
struct alignas(128) StripMatrix {
  static constexpr int kRows = kRowCount;
  uint4 piece[kColumns / kPiece][kRows];

  __device__ __forceinline__ Operand16 left(int i, int j) const {
    return load<Operand16, false>(i, j, quarters_down());
  }
  __device__ __forceinline__ Operand16 left_transposed(int i, int j) const {
    return load<Operand16, true>(i, j, quarters_across());
  }
  __device__ __forceinline__ Right<BFloat16> right(int i, int j) const {
    return load<Right<BFloat16>, true>(i, j, quarters_down());
  }
  __device__ __forceinline__ Right<BFloat16> right_transposed(int i, int j) const {
    return load<Right<BFloat16>, false>(i, j, quarters_across());
  }

  // Lanes that do not `keep` their elements store zeros.
  __device__ __forceinline__ void store(int i, int j, const Operand16& frag, bool keep) {
    auto* mine = reinterpret_cast<uint32_t*>(&piece[2 * j][i * kFragSide]) + lane_id();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      mine[4 * (quarter / 2 * kRows + quarter % 2 * 8)] = keep ? frag.plane[0][quarter] : 0;
  }

 private:
  template <class Operand, bool kTranspose>
  __device__ __forceinline__ Operand load(int i, int j, LanePlace place) const {
    const uint32_t mine = shared_address(this) + (place.column / kPiece * kRows + place.row) * 16;
    return load_operand<Operand, kTranspose>(mine + (2 * j * kRows + i * kFragSide) * 16, 0);
  }
};

using ValueRows = StripMatrix<kHeadSize, kTokens>;  // X^T or E^T

struct ChunkValues {
  StripMatrix<kTokens, kHeadSize> d_o;
  ValueRows x, e;
};

// What the block copies ahead: for the way forward, or for one chunk of the way back.
union Stage {
  ValueRows residuals[kChunks - 1];
  ChunkValues chunk;
};

// F or H of a chunk, divided by where its two tokens are.
struct Scores {
  // [0] has the pairs in runs 0 and 1, or 2 and 3. [1] has those across the middle.
  StripMatrix<kTokens, kTokens> between[2];
  struct alignas(16) {
    float column[kRun][kRun];
    float padding[4];  // puts the runs in different banks
  } within[kRuns];
};

struct BothScores {
  Scores f, h;

  __device__ __forceinline__ float d_beta(int token) const {
    return h.within[token / kRun].column[token % kRun][token % kRun];
  }
};

}  // namespace gdn::cuda::portable::sweep
