// 64 x 64 tiles of 16-bit elements in the layout that TMA and wgmma share, and products of them.
#pragma once

#include "cuda/primitives/packed_frag.cuh"
#include "cuda/primitives/scalars.cuh"
#include "cuda/primitives/sm90/ptx.cuh"

namespace gdn::cuda::hopper {

inline constexpr int kTileSide = 64;
inline constexpr int kTileFrags = kTileSide / kFragSide;
inline constexpr int kSwizzledRowBytes = 128;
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

  // One block row of this tile and of those after it. All their blocks share four addresses, where
  // left() would keep one in a register for each.
  class FragRow {
   public:
    __device__ __forceinline__ FragRow(const Tile& first, int i)
        : address_(first.address(i, 0, quarters_down())) {}

    template <class P>
    __device__ __forceinline__ Left<P> left(int tiles_on, int j) const {
      return load<Left<P>, false>((address_ ^ j * 32) + tiles_on * sizeof(Tile));
    }

   private:
    uint32_t address_;
  };

 private:
  __device__ __forceinline__ uint32_t address(int i, int j, LanePlace place) const {
    const uint32_t in_first_frag = place.row * 128 + (place.column / 8 ^ lane_id() % 8) * 16;
    return ((shared_address(this) + in_first_frag) ^ j * 32) + i * kFragSide * 128;
  }

  template <class Operand, bool kTranspose>
  __device__ __forceinline__ static Operand load(uint32_t address) {
    Operand operand;
    load_matrices<kTranspose>(operand.plane[0], address);
    return operand;
  }
};

// Loads a tile of a tensor that TMA cannot follow, with zeros outside the span and past `columns`.
// The caller is one of kThreads consecutive threads that share the work.
template <int kThreads>
__device__ __forceinline__ void gather_tile(Tile& tile, const View<4>& view, int columns,
                                            const Span& span, int chunk, int head,
                                            int first_column) {
  const int first = chunk * kChunk;
  const auto* origin = static_cast<const uint16_t*>(view.data) +
                       view.offset(span.batch, span.begin + first, head, first_column);
  const bool tokens_adjacent = view.stride[1] == 1;
#pragma unroll 1
  for (int i = threadIdx.x % kThreads; i < kChunk * 8; i += kThreads) {
    const int row = tokens_adjacent ? i % kChunk : i / 8;
    const int column = 8 * (tokens_adjacent ? i / kChunk : i % 8);
    tile.piece_at(row, column) =
        gather_piece(origin + row * view.stride[1] + column * view.stride[3], view.stride[3],
                     first + row < span.length ? columns - first_column - column : 0);
  }
}

__device__ __forceinline__ Left<BFloat16> to_bfloat16(const uint32_t (&float16)[4]) {
  return to_left<BFloat16>(
      to_frag(Left<Float16>{{{float16[0], float16[1], float16[2], float16[3]}}}));
}

// Converts consecutive tiles from float16, in place. The caller is one of kThreads consecutive
// threads that share the work.
template <int kThreads, int kTiles, int kUnrolled>
__device__ __forceinline__ void convert_to_bfloat16(Tile* tiles) {
  uint4* mine = tiles->piece[0] + threadIdx.x % kThreads;
#pragma unroll kUnrolled
  for (int at = 0; at < kTiles * sizeof(Tile) / sizeof(uint4); at += kThreads) {
    const uint4 given = mine[at];
    const auto& [words] = to_bfloat16({given.x, given.y, given.z, given.w});
    mine[at] = {words[0][0], words[0][1], words[0][2], words[0][3]};
  }
}

// How wgmma finds a matrix in shared memory: its address, two distances that depend on the layout,
// and the swizzle.
template <int kLeadingBytes, int kStrideBytes, bool kSwizzled>
class Descriptor {
 public:
  __device__ __forceinline__ explicit Descriptor(const void* matrix)
      : low_(shared_address(matrix) / 16 % (1 << 14) | kLeadingBytes / 16 << 16) {
    pin(low_);  // or descriptors outlive their product, in the hope of another use
  }

  __device__ __forceinline__ uint64_t at(uint32_t bytes) const {
    return uint64_t{kSwizzled} << 62 | uint64_t{kStrideBytes / 16} << 32 | (low_ + bytes / 16);
  }

 private:
  uint32_t low_;
};

// Operands, named for the axis that the product sums over. step(i) is block i along that axis.

// A matrix wider than a tile goes on kApart tiles later. The distances are between those tiles, and
// between groups of eight rows.
template <int kApart>
using TileDescriptor = Descriptor<kApart * sizeof(Tile), 8 * kSwizzledRowBytes, true>;

template <int kApart = 1>
struct TileColumns : TileDescriptor<kApart> {
  static constexpr bool kOverRows = false;
  __device__ __forceinline__ explicit TileColumns(const Tile* first)
      : TileDescriptor<kApart>(first) {}
  __device__ __forceinline__ uint64_t step(int j) const {
    return this->at(j / kTileFrags * kApart * sizeof(Tile) + j % kTileFrags * 32);
  }
};

template <int kApart = 1>
struct TileRows : TileDescriptor<kApart> {
  static constexpr bool kOverRows = true;
  __device__ __forceinline__ explicit TileRows(const Tile* first) : TileDescriptor<kApart>(first) {}
  __device__ __forceinline__ uint64_t step(int i) const {
    return this->at(i * kFragSide * kSwizzledRowBytes);
  }
};

// The distances are between a fragment's quarters, down and across.
template <int kColumns>
struct PackedFragRows : Descriptor<sizeof(PackedFrag) / 4, sizeof(PackedFrag) / 2, false> {
  static constexpr bool kOverRows = true;
  __device__ __forceinline__ explicit PackedFragRows(const PackedFrag (*rows)[kColumns],
                                                     int first_column = 0)
      : Descriptor(*rows + first_column) {}
  __device__ __forceinline__ uint64_t step(int i) const {
    return at(i * kColumns * sizeof(PackedFrag));
  }
};

// These start d = a b, plus d if kAdd, for the whole warpgroup. wgmma_commit() closes a group of
// products, and wgmma_await() waits for it.

// This one calls after(i) when it has started step i.
template <bool kAdd, class P, int N, int kSteps, class B, class After>
__device__ __forceinline__ void start_product(Frag16 (&d)[N], Left<P> (&a)[kSteps], const B& b,
                                              After after) {
  wgmma<kAdd, B::kOverRows>(d, a[0], b.step(0));
  after(0);
#pragma unroll
  for (int i = 1; i < kSteps; ++i) {
    wgmma<true, B::kOverRows>(d, a[i], b.step(i));
    after(i);
  }
}

template <bool kAdd, class P, int N, int kSteps, class B>
__device__ __forceinline__ void start_product(Frag16 (&d)[N], Left<P> (&a)[kSteps], const B& b) {
  start_product<kAdd>(d, a, b, [](int) {});
}

template <class P, int kSteps, bool kAdd = false, int N, class A, class B>
__device__ __forceinline__ void start_shared_product(Frag16 (&d)[N], const A& a, const B& b) {
  wgmma<kAdd, A::kOverRows, B::kOverRows, P>(d, a.step(0), b.step(0));
#pragma unroll
  for (int i = 1; i < kSteps; ++i)
    wgmma<true, A::kOverRows, B::kOverRows, P>(d, a.step(i), b.step(i));
}

// wgmma runs in the background, which the compiler does not know. These two pin the registers, so
// that no ordinary use of them moves to where wgmma has them.

// Hands registers that ordinary instructions wrote over to the groups started next.
template <class... Arrays>
__device__ __forceinline__ void wgmma_acquire(Arrays&... arrays) {
  (pin(arrays), ...);
  wgmma_fence();
}

// Waits until at most kGroupsLeft groups are running, and takes their registers back.
template <int kGroupsLeft, class... Arrays>
__device__ __forceinline__ void wgmma_await(Arrays&... arrays) {
  wgmma_wait<kGroupsLeft>();
  (pin(arrays), ...);
}

}  // namespace gdn::cuda::hopper
