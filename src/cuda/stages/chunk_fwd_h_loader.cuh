// One chunk after another of a 64 x kColumns operand, for a group of four warps.
//
// next() moves on to the first chunk, and then to each later one. Each warp takes its part of it:
// row_frag() from its 16 rows, or column_frag() from the transpose of its quarter of the columns.
// Columns are interleaved, as in kernel.cuh. Rows past the end hold zeros or stale values.
#pragma once

#include "cuda/stages/kernel.cuh"

namespace gdn::cuda::portable {

enum class Parts { kRows, kColumns };

// Whether one chunk's operands can wait in registers while the next one's are loading. If not, a
// stream clears its registers before each load, which frees them since their last use.
template <class Element, int kColumns>
inline constexpr bool kLoadsAhead = kColumns <= (std::is_same_v<Element, AnyLayout> ? 64 : 128);

// Loads the operand straight into the registers of the warp that needs it. It takes any element and
// any width.
template <class Element, int kColumns, Parts kParts>
class DirectStream;

template <class Element, int kColumns>
class DirectStream<Element, kColumns, Parts::kRows> {
 public:
  struct Buffer {};

  __device__ __forceinline__ DirectStream(const GlobalMatrix<Element>& matrix, Buffer&, int warp)
      : source_(at_lane(matrix.from(warp * kFragSide))) {}

  __device__ __forceinline__ void next() {
    if constexpr (!kLoadsAhead<Element, kColumns>) frags_ = {};
    frags_.load(source_);
    source_ = source_.from(kChunk);
  }

  __device__ __forceinline__ Left<Bf16x2> row_frag(int j) const {
    return to_left<Bf16x2>(frags_.frag(source_, 0, j));
  }

 private:
  GlobalMatrix<Element> source_;
  FragsInFlight<Element, 1, kColumns / kFragSide> frags_;
};

template <class Element, int kColumns>
class DirectStream<Element, kColumns, Parts::kColumns> {
  static constexpr int kOwned = kColumns / kFragSide / kChunkFrags;

 public:
  struct Buffer {};

  __device__ __forceinline__ DirectStream(const GlobalMatrix<Element>& matrix, Buffer&, int warp)
      : source_(matrix.from(column_of(0), warp * kOwned * kFragSide + 2 * row_of(0))) {}

  __device__ __forceinline__ void next() {
#pragma unroll
    for (int n = 0; n < kChunk / 4; ++n) {
#pragma unroll
      for (int i = 0; i < kOwned; ++i) {
        if constexpr (!kLoadsAhead<Element, kColumns>) raw_[i][n / 2][n % 2] = {};
        source_.load(raw_[i][n / 2][n % 2], n / 2 * 8 + n % 2, i * kFragSide);
      }
    }
    source_ = source_.from(kChunk);
  }

  __device__ __forceinline__ Left<Bf16x2> column_frag(int i, int j) const {
    return transposed_frag(
        [&](int row) { return source_.widened(raw_[i][2 * j + row / 8][row % 2]); });
  }

 private:
  GlobalMatrix<Element> source_;
  typename GlobalMatrix<Element>::template Raw<2> raw_[kOwned][kChunk / 8][2] = {};
};

// Floats in shared memory. The padding spreads the lanes' reads over the banks.
template <int kRows, int kColumns, Parts kParts>
struct alignas(16) FloatTile {
  float at[kRows][kColumns + (kParts == Parts::kRows ? 16 : 4)];

  // The fragment that starts here; for Parts::kColumns, its transpose.
  __device__ __forceinline__ Left<Bf16x2> frag(int row, int column) const {
    if constexpr (kParts == Parts::kRows) {
      const auto half = [&](int i) {
        return reinterpret_cast<const float4&>(at[row + row_of(i)][column + 2 * column_of(0)]);
      };
      const float4 upper = half(0);
      const float4 lower = half(2);
      return to_left<Bf16x2>(
          {{upper.x, upper.z, lower.x, lower.z, upper.y, upper.w, lower.y, lower.w}});
    } else {
      return transposed_frag([&](int down) {
        const float2 pair =
            reinterpret_cast<const float2&>(at[row + column_of(0) + down][column + 2 * row_of(0)]);
        return Floats<2>{{pair.x, pair.y}};
      });
    }
  }
};

// For wide operands of any layout, whose addresses would not fit beside them in registers. Each
// warp takes its part through shared memory, in slabs of 16 rows.
template <int kColumns, Parts kParts>
class GatheredStream {
  static constexpr bool kOfRows = kParts == Parts::kRows;
  static constexpr int kSlabs = 4;
  static constexpr int kWidth = kColumns / kSlabs;
  static constexpr int kAcross = kWidth / kFragSide;
  using Slab = FloatTile<kFragSide, kWidth, kParts>;

 public:
  using Buffer = Slab[kChunkFrags];

  __device__ __forceinline__ GatheredStream(const GlobalMatrix<AnyLayout>& matrix, Buffer& buffer,
                                            int warp)
      : source_(kOfRows ? matrix.from(warp * kFragSide, lane_id())
                        : matrix.from(0, warp * kWidth + lane_id())),
        slab_(buffer[warp]) {}

  __device__ __forceinline__ void next() {
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
#pragma unroll 1
      for (int column = 0; column < kWidth; column += kWarpSize) {
        auto rest =
            kOfRows ? source_.from(0, s * kWidth + column) : source_.from(s * kFragSide, column);
        GlobalMatrix<AnyLayout>::Raw<1> raw[kFragSide];
#pragma unroll
        for (int row = 0; row < kFragSide; ++row, rest = rest.from(1)) rest.load(raw[row], 0, 0);
        keep_loads_above();
#pragma unroll
        for (int row = 0; row < kFragSide; ++row)
          slab_.at[row][column + lane_id()] = source_.widened(raw[row]).at[0];
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kAcross; ++i) frags_[s][i] = slab_.frag(0, i * kFragSide);
    }
    source_ = source_.from(kChunk);
  }

  __device__ __forceinline__ Left<Bf16x2> row_frag(int j) const {
    return frags_[j / kAcross][j % kAcross];
  }
  __device__ __forceinline__ Left<Bf16x2> column_frag(int i, int j) const { return frags_[j][i]; }

 private:
  GlobalMatrix<AnyLayout> source_;
  Slab& slab_;
  Left<Bf16x2> frags_[kSlabs][kAcross];
};

// Passes the operand through a ring of buffers in shared memory, which one more warp feeds. A burst
// of loads from the group itself would hold up every access to shared memory behind it.
template <int kColumns, Parts kParts>
class FedStream {
  static constexpr int kRingRows = 3 * kChunk;

 public:
  using Buffer = FloatTile<kRingRows, kColumns, kParts>;

  // The feeding warp's whole work. The group reads chunk i between meet(i) and meet(i + 1).
  template <class Meet>
  __device__ __forceinline__ static void feed(const GlobalMatrix<float>& matrix, Buffer& buffer,
                                              int meetings, Meet meet) {
    const int row = lane_id() / 8;
    const int column = lane_id() % 8 * kVector;
    auto source = matrix.from(row, column);
    int first_row = 0;
#pragma unroll 1
    for (int i = -2; i < meetings; ++i) {
      if (i >= 0) {
        wait_for_copies<1>();
        meet(i);
      }
      const uint32_t target = shared_address(&buffer.at[first_row + row][column]);
      if (i + 3 < meetings) {
#pragma unroll
        for (int down = 0; down < kChunk; down += 4) {
#pragma unroll
          for (int across = 0; across < kColumns; across += 32) {
            copy_async(target + down * sizeof(buffer.at[0]) + across * sizeof(float),
                       source.address(down, across), source.holds(down, across) ? 16 : 0);
          }
        }
      }
      commit_copies();
      source = source.from(kChunk);
      first_row = following(first_row);
    }
  }

  __device__ __forceinline__ FedStream(const GlobalMatrix<float>&, Buffer& buffer, int warp)
      : buffer_(buffer), warp_(warp) {}

  __device__ __forceinline__ void next() { first_row_ = following(first_row_); }

  __device__ __forceinline__ Left<Bf16x2> row_frag(int j) const {
    return buffer_.frag(first_row_ + warp_ * kFragSide, j * kFragSide);
  }

  __device__ __forceinline__ Left<Bf16x2> column_frag(int i, int j) const {
    return buffer_.frag(first_row_ + j * kFragSide, warp_ * kColumns / kChunkFrags + i * kFragSide);
  }

 private:
  __device__ __forceinline__ static int following(int first_row) {
    return first_row + kChunk == kRingRows ? 0 : first_row + kChunk;
  }

  Buffer& buffer_;
  int warp_;
  int first_row_ = -kChunk;
};

}  // namespace gdn::cuda::portable
