#pragma once

#include "cuda/primitives/sm80/global_matrix.cuh"

namespace gdn::cuda::portable {

using Column = Floats<kFragSide>;

// One channel's elements of a chunk's tokens in device memory, in any dtype and layout.
class GlobalColumn {
 public:
  __device__ __forceinline__ GlobalColumn(const View<4>& view, const Span& tokens, int head,
                                          int channel, int channels)
      : first_(element_address(view, view.offset(tokens.batch, tokens.begin, head, channel))),
        step_(view.stride[1] * size_of(view.dtype)),
        rows_(view.present() && channel < channels ? tokens.length : 0),
        dtype_(view.dtype) {}

  struct Bits {
    uint32_t at[kFragSide];
  };

  // Missing elements are zero. Nothing waits for the loads until widened().
  __device__ __forceinline__ Bits load() const {
    Bits bits;
    const char* source = first_;
#pragma unroll
    for (int i = 0; i < kFragSide; ++i, source += step_)
      bits.at[i] = load_bits_if(source, dtype_, i < rows_);
    return bits;
  }

  __device__ __forceinline__ Column widened(const Bits& bits) const {
    Column column;
#pragma unroll
    for (int i = 0; i < kFragSide; ++i) column.at[i] = widen(bits.at[i], dtype_);
    return column;
  }

  __device__ __forceinline__ bool holds(int token) const { return token < rows_; }

  __device__ __forceinline__ void store(const Column& column) const {
    const auto store_as = [&](DType dtype) {
      char* target = first_;
#pragma unroll
      for (int i = 0; i < kFragSide; ++i, target += step_) {
        if (i < rows_) store_float(target, dtype, column.at[i]);
      }
    };
    if (dtype_ == DType::kFloat32) return store_as(DType::kFloat32);
    dtype_ == DType::kFloat16 ? store_as(DType::kFloat16) : store_as(DType::kBFloat16);
  }

 private:
  char* first_;
  int64_t step_;
  int rows_;
  DType dtype_;
};

}  // namespace gdn::cuda::portable
