// Sixteen rows of the transposed state Z = S^T, held by one warp for a whole sequence.
//
// Value columns of S never mix, so a warp that owns rows of Z needs nothing from the other warps,
// and Z serves both as an accumulator and, once rounded, as the left operand of Z K^T and Z Q^T.
#pragma once

#include "cuda/common/scalars.cuh"

namespace gdn::cuda {

__device__ __forceinline__ float power_of_two(int exponent) {
  return __int_as_float((127 + exponent) << 23);
}

// The part of a tensor of states that one warp holds.
struct StatePlace {
  int sequence;
  int head;
  int first_value;
};

template <class P, int kKeyBlocks>
struct StateRows {
  static constexpr bool kScaled = std::is_same_v<P, Float16>;

  Block z[kKeyBlocks];
  // z holds scale() Z, where the scale is 2^-shift. It is below one only while a float16 operand
  // could not hold Z itself. The recurrence is linear in (Z, V), so V and O take the same scale.
  int shift;

  __device__ __forceinline__ float scale() const { return kScaled ? power_of_two(-shift) : 1.0F; }
  __device__ __forceinline__ float unscale() const { return kScaled ? power_of_two(shift) : 1.0F; }

  __device__ __forceinline__ void clear() {
    shift = 0;
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) z[j] = {};
  }

  __device__ __forceinline__ void multiply_by(float factor) {
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) z[j] = scaled(z[j], factor);
  }

  // Call clear() first: what the tensor lacks is left alone.
  __device__ __forceinline__ void load(const ForwardProblem& p, const StatePlace& place) {
    transfer<true>(p, p.initial_state, place);
  }

  // This ends the sequence: z is spent.
  __device__ __forceinline__ void store(const ForwardProblem& p, const StatePlace& place) {
    if constexpr (kScaled) multiply_by(unscale());
    transfer<false>(p, p.final_state, place);
  }

  // floor(log2) of the warp's largest |z|.
  __device__ __forceinline__ int largest_exponent() const {
    float largest[4] = {};
#pragma unroll
    for (int i = 0; i < 8 * kKeyBlocks; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(z[i / 8].x[i % 8]));
    const float mine = fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]));
    return static_cast<int>(__reduce_max_sync(kAllLanes, __float_as_uint(mine)) >> 23) - 127;
  }

  // Call before each chunk. It leaves |z| under 2^10, and so room for the sums of one chunk.
  __device__ __forceinline__ void fit_operand_range() {
    if constexpr (kScaled) {
      const int wanted = min(max(shift + largest_exponent() - 9, 0), 120);
      if (wanted != shift) multiply_by(power_of_two(shift - wanted));
      shift = wanted;
    }
  }

 private:
  template <bool kLoad>
  __device__ __forceinline__ void transfer(const ForwardProblem& p, const View<4>& states,
                                           const StatePlace& place) {
    if (!states.present() || place.first_value >= p.value_dim) return;
    const int64_t key_stride = states.stride[2];
    const int64_t value_stride = states.stride[3];
    const int64_t first =
        states.offset(place.sequence, place.head, column_of(0), place.first_value + row_of(0));
    const bool whole_blocks = p.key_dim % kBlock == 0 && p.value_dim % kBlock == 0;
    if (whole_blocks && states.dtype == DType::kFloat32) {
      float* origin = static_cast<float*>(states.data) + first;
      if (value_stride == 1) return transfer_keys_first<kLoad>(origin, key_stride, p.key_dim);
      if (key_stride == 1 && __all_sync(kAllLanes, reinterpret_cast<uintptr_t>(origin) % 8 == 0)) {
        return transfer_values_first<kLoad>(origin, value_stride, p.key_dim);
      }
    }
    // Any dtype, shape and strides. The blocks take turns at z[0], which keeps the code short.
#pragma unroll 1
    for (int key = 0; key < kKeyBlocks * kBlock; key += kBlock) {
      Block block = z[0];
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        if (key + column_of(e) >= p.key_dim || place.first_value + row_of(e) >= p.value_dim) continue;
        const int64_t at = first + (key + e % 2 + e / 4 * 8) * key_stride + (e & 2) * 4 * value_stride;
        if constexpr (kLoad) {
          block.x[e] = load_float(states, at);
        } else {
          static_cast<float*>(states.data)[at] = block.x[e];
        }
      }
#pragma unroll
      for (int j = 1; j < kKeyBlocks; ++j) z[j - 1] = z[j];
      z[kKeyBlocks - 1] = block;
    }
  }

  template <bool kLoad>
  __device__ __forceinline__ void transfer_keys_first(float* row, int64_t key_stride, int keys) {
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) {
      if (j * kBlock >= keys) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* x = z[j].x + i % 2 + i / 2 * 4;
        if constexpr (kLoad) {
          x[0] = row[0];
          x[2] = row[8];
        } else {
          row[0] = x[0];
          row[8] = x[2];
        }
        row += (i % 2 == 0 ? 1 : 7) * key_stride;
      }
    }
  }

  template <bool kLoad>
  __device__ __forceinline__ void transfer_values_first(float* row, int64_t value_stride, int keys) {
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) {
      if (j * kBlock >= keys) continue;
#pragma unroll
      for (int e = 0; e < 8; e += 2) {
        auto* pair = reinterpret_cast<float2*>(row + (e & 2) * 4 * value_stride + j * kBlock + e / 4 * 8);
        if constexpr (kLoad) {
          const float2 loaded = *pair;
          z[j].x[e] = loaded.x;
          z[j].x[e + 1] = loaded.y;
        } else {
          *pair = {z[j].x[e], z[j].x[e + 1]};
        }
      }
    }
  }
};

}  // namespace gdn::cuda
