// A warp's rows of the state on their way between its registers and a tensor of any layout.
#pragma once

#include "cuda/primitives/sm80/global_matrix.cuh"
#include "cuda/rule/state_rows.cuh"

namespace gdn::cuda::portable {

// Sixteen rows of a matrix that has a row for each value column.
struct MatrixRows {
  int index;  // a slot or a segment
  int head;
  int first_value;
};

// Hides the strides, or the compiler would keep every element's offset in registers through every
// chunk.
__device__ __forceinline__ View<4> pinned(View<4> states) {
  pin(states.stride[2]);
  pin(states.stride[3]);
  return states;
}

// The transposed state, from this lane's first element.
__device__ __forceinline__ GlobalMatrix<AnyLayout> state_at_lane(const RuleProblem& p,
                                                                 const View<4>& states,
                                                                 const MatrixRows& rows,
                                                                 int first_key) {
  const View<3> transpose{states.data, states.dtype, {0, states.stride[3], states.stride[2]}};
  return GlobalMatrix<AnyLayout>(transpose, states.offset(rows.index, rows.head), p.value_dim,
                                 p.key_dim)
      .from(rows.first_value + row_of(0), first_key + column_of(0));
}

template <class P, int kKeyFrags>
__device__ __forceinline__ void load_state(StateRows<P, kKeyFrags>& state, const RuleProblem& p,
                                           const View<4>& states, const MatrixRows& rows,
                                           int first_key = 0) {
  const auto source = state_at_lane(p, states, rows, first_key);
#pragma unroll
  for (int j = 0; j < kKeyFrags; ++j) {
    state.z[j] = make_frag([&](int e) {
      return __uint_as_float(source.load_bits((e & 2) * 4, j * kFragSide + e % 2 + e / 4 * 8));
    });
  }
#pragma unroll
  for (int j = 0; j < kKeyFrags; ++j) {
    state.z[j] =
        make_frag([&](int e) { return widen(__float_as_uint(state.z[j].x[e]), states.dtype); });
  }
}

template <class P, int kKeyFrags>
__device__ __forceinline__ void store_state(const StateRows<P, kKeyFrags>& state,
                                            const RuleProblem& p, const View<4>& states,
                                            const MatrixRows& rows, int first_key = 0) {
  const auto target = state_at_lane(p, states, rows, first_key);
  const auto for_each_element = [&](auto store) {
#pragma unroll
    for (int i = 0; i < 8 * kKeyFrags; ++i) {
      const int row = (i & 2) * 4;
      const int key = i % 2 + i / 4 * 8;
      store(target.address(row, key), state.z[i / 8].x[i % 8] * state.unshift()[i % 8],
            target.holds(row, key));
    }
  };
  if (states.dtype == DType::kFloat32) {
    for_each_element([](char* address, float value, bool valid) {
      const uint32_t bits[] = {__float_as_uint(value)};
      store_if(address, bits, valid);
    });
  } else {
    for_each_element([&](char* address, float value, bool valid) {
      const uint32_t half = pack<__half>(value, 0);
      const uint32_t bits = states.dtype == DType::kFloat16 ? half : pack<__nv_bfloat16>(value, 0);
      if (valid) *reinterpret_cast<uint16_t*>(address) = static_cast<uint16_t>(bits);
    });
  }
}

}  // namespace gdn::cuda::portable
