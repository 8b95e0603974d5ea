// Sixteen rows of the transposed state Z = S^T, held by one warp for a whole sequence.
//
// Value columns of S never mix, so a warp that owns rows of Z needs nothing from the other warps,
// and Z serves both as an accumulator and, once rounded, as the left operand of Z K^T and Z Q^T.
#pragma once

#include "cuda/rule/operand_range.cuh"

namespace gdn::cuda {

template <class P, int kKeyFrags>
struct StateRows {
  Frag16 z[kKeyFrags];
  Exponents shift{0, 0};  // Z = z 2^shift; see operand_range.cuh

  __device__ __forceinline__ AlongRows<float> unshift() const {
    return kNeedsShifts<P> ? reshift(shift, unshifted()) : AlongRows<float>(1.0F, 1.0F);
  }

  __device__ __forceinline__ void fill(float value) {
    shift = unshifted();
#pragma unroll
    for (int j = 0; j < kKeyFrags; ++j) z[j] = make_frag([&](int) { return value; });
  }

  __device__ __forceinline__ void remove_shift() {
    if constexpr (kNeedsShifts<P>) set_shift(unshifted());
  }

  __device__ __forceinline__ bool is_unshifted() const { return (shift.at[0] | shift.at[1]) == 0; }

  // Scales small rows of Z itself up to the larger ordinary sizes, and adds the exponents that undo
  // that to `total`, as far as float32 has room for them.
  __device__ __forceinline__ void enlarge(Exponents& total) {
    const Exponents found = exponents();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int part = max(min(found.at[i] - (kTopExponent - 3), 0), -kLargestGain - total.at[i]);
      total.at[i] += part;
      shift.at[i] -= part;
    }
    set_shift(unshifted());
  }

  // Makes z fit to be rounded to an operand.
  __device__ __forceinline__ void fit_operand_range() {
    const Exponents stored = row_exponents(z);
    Exponents wanted = shift;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // A shift ends as soon as the row can do without.
      const bool is_zero = stored.at[i] <= kExponentOfZero;
      wanted.at[i] = is_zero ? 0 : fitting_shift(stored.at[i] + shift.at[i]);
    }
    set_shift(wanted);
  }

  // The exponents of Z's rows.
  __device__ __forceinline__ Exponents exponents() const {
    Exponents found = row_exponents(z);
#pragma unroll
    for (int i = 0; i < 2; ++i) found.at[i] += found.at[i] <= kExponentOfZero ? 0 : shift.at[i];
    return found;
  }

  // The exponents of Z's rows, or kExponentOfNaN for a row that is not finite.
  __device__ __forceinline__ AlongRows<int16_t> exponents_with_nan() const {
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < 8 * kKeyFrags; ++i) {
      largest[i / 2 % 2] = max_or_nan(largest[i / 2 % 2], fabsf(z[i / 8].x[i % 8]));
    }
    const auto of_row = [&](int i) {
      const float half = max_or_nan(largest[i], __shfl_xor_sync(kAllLanes, largest[i], 1));
      const int exponent = exponent_of(max_or_nan(half, __shfl_xor_sync(kAllLanes, half, 2)));
      const bool is_shifted =
          kNeedsShifts<P> && exponent != kExponentOfNaN && exponent != kExponentOfZero;
      return static_cast<int16_t>(exponent + (is_shifted ? shift.at[i] : 0));
    };
    return {of_row(0), of_row(1)};
  }

  // The factor of z that decays it and gives it the shift of the chunk's writes.
  __device__ __forceinline__ AlongRows<float> decay_factor(float decay, const ChunkShifts& shifts) {
    AlongRows<float> factor(decay, decay);
    if (shifts.any) {
      factor = factor * reshift(shift, shifts.writes);
      shift = shifts.writes;
    }
    return factor;
  }

 private:
  __device__ __forceinline__ void set_shift(const Exponents& wanted) {
    multiply_rows(z, reshift(shift, wanted));
    shift = wanted;
  }
};

}  // namespace gdn::cuda
