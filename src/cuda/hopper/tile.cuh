// 64 x 64 tiles of 16-bit elements in the layout that TMA and wgmma share, and products of them.
#pragma once

#include "cuda/hopper/ptx.cuh"

namespace gdn::cuda::hopper {

inline constexpr int kTileSide = 64;
inline constexpr int kTileBlocks = kTileSide / kBlock;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;

// Rows are 128 bytes. Piece p (16 bytes) of row r is stored in place p xor (r % 8), so that the
// pieces of one column fall in different banks. In shared memory a tile is aligned to 1024 bytes.
// A wider matrix is consecutive tiles. Blocks are named by their row and column, in blocks.
struct Tile {
  uint4 piece[kTileSide][8];

  __device__ __forceinline__ uint4& piece_at(int row, int column) {
    return piece[row][column / 8 ^ row % 8];
  }

  template <class P>
  __device__ __forceinline__ Left<P> left(int i, int j) const {
    return load<Left<P>, false>(address(i, j, quarters_down()));
  }
  template <class P>
  __device__ __forceinline__ Left<P> left_transposed(int i, int j) const {
    return load<Left<P>, true>(address(i, j, quarters_across()));
  }
  template <class P>
  __device__ __forceinline__ Right<P> right(int i, int j) const {
    return load<Right<P>, true>(address(i, j, quarters_down()));
  }

  template <class P>
  __device__ __forceinline__ void store(int i, int j, const Left<P>& block) {
    store_matrices<false>(address(i, j, quarters_down()), block.plane[0]);
  }
  template <class P>
  __device__ __forceinline__ void store_transposed(int i, int j, const Left<P>& block) {
    store_matrices<true>(address(i, j, quarters_across()), block.plane[0]);
  }

 private:
  __device__ __forceinline__ uint32_t address(int i, int j, LanePlace place) const {
    const uint32_t in_first_block = place.row * 128 + (place.column / 8 ^ lane_id() % 8) * 16;
    return ((shared_address(this) + in_first_block) ^ j * 32) + i * kBlock * 128;
  }

  template <class Operand, bool kTranspose>
  __device__ __forceinline__ static Operand load(uint32_t address) {
    Operand operand;
    load_matrices<kTranspose>(operand.plane[0], address);
    return operand;
  }
};

// How wgmma finds a matrix: its address, the distance between tiles, the distance between groups of
// eight rows (all in 16-byte units), and the 128-byte swizzle.
class Descriptor {
 public:
  __device__ __forceinline__ explicit Descriptor(const Tile* tiles)
      : low_(shared_address(tiles) / 16 % (1 << 14) | sizeof(Tile) / 16 << 16) {
    pin(low_);  // or descriptors outlive their product, in the hope of another use
  }

  __device__ __forceinline__ uint64_t at_block_column(int j) const {
    return at(j / kTileBlocks * sizeof(Tile) + j % kTileBlocks * 32);
  }
  __device__ __forceinline__ uint64_t at_block_row(int i) const { return at(i * kBlock * 128); }

 private:
  __device__ __forceinline__ uint64_t at(uint32_t bytes) const {
    return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | (low_ + bytes / 16);
  }

  uint32_t low_;
};

// Each of these starts a product for the whole warpgroup. wgmma_commit() closes a group of them,
// and finish() waits for it.

// d = a b^T, plus d if kAdd. b has 64 rows.
template <bool kAdd, class P, int kSteps>
__device__ __forceinline__ void start_times_transposed(Block (&d)[kTileBlocks],
                                                       Left<P> (&a)[kSteps], const Tile* b) {
  const Descriptor matrix(b);
  wgmma<kAdd, true>(d, a[0], matrix.at_block_column(0));
#pragma unroll
  for (int j = 1; j < kSteps; ++j) wgmma<true, true>(d, a[j], matrix.at_block_column(j));
}

// d = a b, plus d if kAdd.
template <bool kAdd, class P, int N, int kSteps>
__device__ __forceinline__ void start_times(Block (&d)[N], Left<P> (&a)[kSteps], const Tile* b) {
  const Descriptor matrix(b);
  wgmma<kAdd, false>(d, a[0], matrix.at_block_row(0));
#pragma unroll
  for (int i = 1; i < kSteps; ++i) wgmma<true, false>(d, a[i], matrix.at_block_row(i));
}

// d = a b^T, for a and b of 64 rows and kSteps blocks of columns.
template <class P, int kSteps>
__device__ __forceinline__ void start_gram(Block (&d)[kTileBlocks], const Tile* a, const Tile* b) {
  const Descriptor left(a);
  const Descriptor right(b);
  wgmma<false, P>(d, left.at_block_column(0), right.at_block_column(0));
#pragma unroll
  for (int j = 1; j < kSteps; ++j)
    wgmma<true, P>(d, left.at_block_column(j), right.at_block_column(j));
}

// wgmma runs in the background, which the compiler does not know. These two pin the registers, so
// that no ordinary use of them moves to where wgmma has them.

// Hands registers that ordinary instructions wrote over to the groups started next.
template <class... Arrays>
__device__ __forceinline__ void hand_over(Arrays&... arrays) {
  (pin(arrays), ...);
  wgmma_fence();
}

// Waits until at most kGroupsLeft groups are running, and takes their registers back.
template <int kGroupsLeft, class... Arrays>
__device__ __forceinline__ void finish(Arrays&... arrays) {
  wgmma_wait<kGroupsLeft>();
  (pin(arrays), ...);
}

}  // namespace gdn::cuda::hopper
