// A matrix in device memory, read and written a few neighbouring elements at a time.
//
// GlobalMatrix<float>, <__nv_bfloat16> and <__half> use vector accesses and need what
// is_vectorizable() checks. GlobalMatrix<AnyLayout> takes every dtype and stride. Both read zeros
// outside the matrix and write nothing there.
#pragma once

#include "cuda/common/launch.hpp"
#include "cuda/common/scalars.cuh"

namespace gdn::cuda::portable {

struct AnyLayout {};

inline constexpr int kVector = 4;  // elements in the widest access

// Rows run along axis 1 of a per-token view, and along the key axis of per-chunk states.
template <int Rank>
inline constexpr int kRowAxis = Rank == 5 ? 3 : 1;

template <int Rank>
bool is_vectorizable(const View<Rank>& view, DType dtype, int columns) {
  constexpr int64_t kLongestStride = int64_t{1} << 22;  // offsets within 256 rows fit 32 bits
  const int64_t stride = view.stride[kRowAxis<Rank>];
  return view.dtype == dtype && columns % kVector == 0 && stride >= 0 && stride <= kLongestStride &&
         has_aligned_rows(view, kVector * size_of(dtype));
}

template <int N>
struct Floats {
  float at[N];
};

template <class Element>
class GlobalMatrix {
  static constexpr bool kAny = std::is_same_v<Element, AnyLayout>;
  static constexpr bool kPacked = !kAny && sizeof(Element) == 2;
  using Stride = std::conditional_t<kAny, int64_t, int>;

 public:
  // N elements as they were loaded. Widening them waits for the load.
  template <int N>
  struct alignas(kPacked ? 2 * N : 4 * N) Raw {
    uint32_t word[kPacked ? N / 2 : N];
  };

  // `origin` is the element offset in `view` of row 0, column 0.
  template <int Rank>
  __device__ __forceinline__ GlobalMatrix(const View<Rank>& view, int64_t origin, int rows,
                                          int columns)
      : dtype_(view.dtype),
        data_(static_cast<char*>(view.data) + origin * element_bytes()),
        row_stride_(static_cast<Stride>(view.stride[kRowAxis<Rank>])),
        column_stride_(kAny ? static_cast<Stride>(view.stride[Rank - 1]) : 1),
        rows_(rows),
        columns_(columns) {}

  // The part of the matrix from `row` on.
  __device__ __forceinline__ GlobalMatrix from_row(int row) const {
    GlobalMatrix rest = *this;
    rest.data_ += static_cast<int64_t>(row) * row_stride_ * element_bytes();
    rest.rows_ -= row;
    return rest;
  }

  __device__ __forceinline__ bool holds(int row, int column) const {
    return row < rows_ && column < columns_;
  }

  __device__ __forceinline__ char* address(int row, int column) const {
    return data_ + static_cast<int64_t>(offset(row, column)) * element_bytes();
  }

  template <int N>
  __device__ __forceinline__ Raw<N> load(int row, int column) const {
    Raw<N> raw{};
    if constexpr (kAny) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (holds(row, column + i)) raw.word[i] = load_bits(data_, dtype_, offset(row, column + i));
      }
    } else if (holds(row, column)) {
      raw = *reinterpret_cast<const Raw<N>*>(address(row, column));
    }
    return raw;
  }

  template <int N>
  __device__ __forceinline__ Floats<N> widened(const Raw<N>& raw) const {
    Floats<N> floats;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (kPacked) {
        const float2 pair = unpack<Element>(raw.word[i / 2]);
        floats.at[i] = i % 2 == 0 ? pair.x : pair.y;
      } else {
        floats.at[i] = widen(raw.word[i], kAny ? dtype_ : DType::kFloat32);
      }
    }
    return floats;
  }

  template <int N>
  __device__ __forceinline__ void store(int row, int column, const Floats<N>& floats) const {
    if constexpr (kAny) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (holds(row, column + i)) store_float(data_, dtype_, offset(row, column + i), floats.at[i]);
      }
    } else {
      Raw<N> raw;
#pragma unroll
      for (int i = 0; i < N; i += kPacked ? 2 : 1) {
        if constexpr (kPacked) {
          raw.word[i / 2] = pack<Element>(floats.at[i], floats.at[i + 1]);
        } else {
          raw.word[i] = __float_as_uint(floats.at[i]);
        }
      }
      if (holds(row, column)) *reinterpret_cast<Raw<N>*>(address(row, column)) = raw;
    }
  }

  // Asks L2 for the first kRows x kColumns elements; `threads` threads share the asking.
  template <int kRows, int kColumns>
  __device__ __forceinline__ void prefetch(int thread, int threads) const {
    constexpr int kPiece = kPacked ? 32 : 16;  // 64 bytes, what L2 fetches at once
    constexpr int kPieces = kColumns / kPiece;
#pragma unroll 1
    for (int piece = thread; piece < kRows * kPieces; piece += threads) {
      const int row = piece / kPieces;
      const int column = piece % kPieces * kPiece;
      if (holds(row, column)) prefetch_to_l2(address(row, column));
    }
  }

 private:
  __device__ __forceinline__ int element_bytes() const {
    return kAny ? size_of(dtype_) : static_cast<int>(sizeof(Element));
  }

  __device__ __forceinline__ Stride offset(int row, int column) const {
    return row * row_stride_ + column * column_stride_;
  }

  DType dtype_;
  char* data_;
  Stride row_stride_;
  Stride column_stride_;
  int rows_;
  int columns_;
};

}  // namespace gdn::cuda::portable
