// One chunk after another of a 64 x kColumns operand, for a group of four warps.
//
// prime() asks for the first chunks and start() for one more. Between arrive() and the next start(), each warp takes its part:
// row_block() from its 16 rows, or column_block() from the transpose of its quarter of the columns.
// Columns are interleaved, as in stage.cuh. Rows past the end hold zeros or stale values.
#pragma once

#include "cuda/portable/stage.cuh"

namespace gdn::cuda::portable {

enum class Parts { kRows, kColumns };

// Straight into the registers of the warp that needs it. It takes any element and any width.
template <class Element, int kColumns, Parts kParts>
class DirectStream {
  static constexpr int kBlocks = kColumns / kBlock;
  static constexpr bool kByRows = kParts == Parts::kRows;

 public:
  struct Buffer {};

  __device__ __forceinline__ DirectStream(const GlobalMatrix<Element>& matrix, Buffer&, int warp)
      : source_(at_lane(kByRows ? matrix.from(warp * kBlock)
                                : matrix.from(0, warp * kColumns / kChunkBlocks))) {}

  __device__ __forceinline__ void start() {
    blocks_.load(source_);
    source_ = source_.from(kChunk);
  }

  __device__ __forceinline__ void prime() { start(); }
  __device__ __forceinline__ void arrive() {}

  __device__ __forceinline__ Left<Split> row_block(int j) const {
    return to_left<Split>(blocks_.block(source_, 0, j));
  }

  __device__ __forceinline__ Left<Split> column_block(int i, int j) const {
    return transposed_left(to_left<Split>(blocks_.block(source_, j, i)));
  }

 private:
  GlobalMatrix<Element> source_;
  BlocksInFlight<Element, kByRows ? 1 : kChunkBlocks, kByRows ? kBlocks : kBlocks / kChunkBlocks>
      blocks_;
};

// Through two buffers in shared memory. With a chunk always on its way, a step need not last as long
// as a round trip to L2.
template <int kColumns, Parts kParts>
class StagedStream {
  static constexpr bool kByRows = kParts == Parts::kRows;
  static constexpr int kGroupThreads = kChunkBlocks * kWarpSize;

 public:
  // The padding spreads the lanes' reads over the banks.
  struct alignas(16) Buffer {
    float at[2 * kChunk][kColumns + (kByRows ? 16 : 4)];
  };

  // A warp copies 16 rows, four at a time.
  __device__ __forceinline__ StagedStream(const GlobalMatrix<float>& matrix, Buffer& buffer,
                                          int warp)
      : buffer_(buffer), warp_(warp), source_(matrix.from(copied_row(), copied_column())) {}

  __device__ __forceinline__ void start() {
    meet();
    const uint32_t target = shared_address(&buffer_.at[first_row_ + copied_row()][copied_column()]);
#pragma unroll
    for (int down = 0; down < kBlock; down += 4) {
#pragma unroll
      for (int across = 0; across < kColumns; across += 32) {
        copy_async(target + down * sizeof(buffer_.at[0]) + across * sizeof(float),
                   source_.address(down, across), source_.holds(down, across) ? 16 : 0);
      }
    }
    commit_copies();
    first_row_ ^= kChunk;
    source_ = source_.from(kChunk);
  }

  __device__ __forceinline__ void prime() {
#pragma unroll 1
    for (int i = 0; i < 2; ++i) start();
  }

  __device__ __forceinline__ void arrive() {
    wait_for_copies<1>();
    meet();
  }

  __device__ __forceinline__ Left<Split> row_block(int j) const {
    const auto half = [&](int i) {
      return reinterpret_cast<const float4&>(
          buffer_.at[first_row_ + warp_ * kBlock + row_of(i)][j * kBlock + 2 * column_of(0)]);
    };
    const float4 upper = half(0);
    const float4 lower = half(2);
    return to_left<Split>(
        {{upper.x, upper.z, lower.x, lower.z, upper.y, upper.w, lower.y, lower.w}});
  }

  __device__ __forceinline__ Left<Split> column_block(int i, int j) const {
    const int column = warp_ * kColumns / kChunkBlocks + i * kBlock + 2 * row_of(0);
    Block block;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int e = pair % 2 + pair / 2 * 4;
      const float2 two =
          reinterpret_cast<const float2&>(buffer_.at[first_row_ + j * kBlock + column_of(e)][column]);
      block.x[e] = two.x;
      block.x[e + 2] = two.y;
    }
    return to_left<Split>(block);
  }

 private:
  __device__ __forceinline__ int copied_row() const { return warp_ * kBlock + lane_id() / 8; }
  __device__ __forceinline__ static int copied_column() { return lane_id() % 8 * kVector; }

  // A warp reads only its own rows, but everybody's columns.
  __device__ __forceinline__ static void meet() {
    if constexpr (kByRows) {
      __syncwarp();
    } else {
      barrier_sync(kColumnsBarrier, kGroupThreads);
    }
  }

  static constexpr int kColumnsBarrier = 3;

  Buffer& buffer_;
  int first_row_ = 0;  // of the buffer that is read next, and then filled
  int warp_;
  GlobalMatrix<float> source_;
};

}  // namespace gdn::cuda::portable
