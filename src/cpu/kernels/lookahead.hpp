// One head's rows lie a page or more apart in a tensor, too far for the processor to foresee. So a
// kernel lists the rows of its next chunk, and its products prefetch them a little at a time.
#pragma once

#include <cstdint>

#include "cpu/kernels/transfer.hpp"

namespace gdn::cpu::GDN_ISA {

class Lookahead {
 public:
  void clear() { next_ = count_ = 0; }

  // What does not fit the list is left to be fetched when it is used.
  void expect(const Slice& slice) {
    if (slice.data == nullptr || slice.column_stride != 1) return;
    const int64_t bytes = size_of(slice.dtype);
    int count = count_;
    for (int row = 0; row < slice.rows; ++row) {
      const char* first =
          static_cast<char*>(slice.data) + (slice.origin + row * slice.row_stride) * bytes;
      // Together, so that the walks of the page table overlap.
      prefetch(first);
      const int64_t length =
          slice.columns * bytes + reinterpret_cast<uintptr_t>(first) % kCacheLine;
      for (int64_t at = 0; at < length && count < kCapacity; at += kPieceLines * kCacheLine) {
        pieces_[count++] = first + at;
      }
    }
    count_ = count;
  }

  void step() {
    if (next_ == count_) return;
    const char* piece = pieces_[next_++];
    for (int line = 0; line < kPieceLines; ++line) prefetch(piece + line * kCacheLine);
  }

 private:
  // Wider vectors take fewer steps over a chunk, so each has more to fetch.
  static constexpr int kPieceLines = kLanes == 16 ? 4 : 1;
  static constexpr int kCapacity = 2048 / kPieceLines;

  int next_ = 0;
  int count_ = 0;
  const char* pieces_[kCapacity];
};

}  // namespace gdn::cpu::GDN_ISA
