// A warp's fragments of the transposed state, between its registers and a tensor of any layout.
//
// This code runs once for each task, mostly from a cold instruction cache, so its length is its
// time. Each of a lane's rows has a pointer that steps along the keys.
#pragma once

#include "cuda/primitives/sm80/ptx.cuh"
#include "cuda/rule/state_transfer.cuh"

namespace gdn::cuda::portable {

// Calls function(r, key fragment, element, address, whether the state has it) for each element of
// this lane in kRows fragments of value columns.
template <int kRows, int kKeyFrags, class Function>
__device__ __forceinline__ void for_each_state_element(const RuleProblem& p, const View<4>& states,
                                                       const MatrixRows& rows, Function function) {
  const int value = rows.first_value + row_of(0);
  const int keys = p.key_dim - column_of(0);
  int64_t to_next = states.stride[2] * size_of(states.dtype);
  pin(to_next);  // or its multiples would take registers through every chunk
  char* addresses[2 * kRows];
#pragma unroll
  for (int i = 0; i < 2 * kRows; ++i) {
    addresses[i] =
        element_address(states, states.offset(rows.index, rows.head, column_of(0), value + 8 * i));
  }
#pragma unroll
  for (int pair = 0; pair < 4 * kKeyFrags; ++pair) {
    const int key = pair / 2 * 8 + pair % 2;
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      function(i / 2, key / kFragSide, key % 2 + i % 2 * 2 + (key & 8) / 2, addresses[i],
               (key < keys) & (value + 8 * i < p.value_dim));
      addresses[i] += pair % 2 == 0 ? to_next : 7 * to_next;
      pin(reinterpret_cast<int64_t&>(addresses[i]));
    }
  }
}

// The rows must come as zero.
template <class P, int kKeyFrags, int kRows>
__device__ __forceinline__ void load_rows(StateRows<P, kKeyFrags> (&state)[kRows],
                                          const RuleProblem& p, const View<4>& states,
                                          const MatrixRows& rows) {
  const auto load = [&](auto load_one) {
    for_each_state_element<kRows, kKeyFrags>(
        p, states, rows, [&](int r, int j, int e, const char* address, bool valid) {
          uint32_t bits[] = {0};
          load_one(bits, address, valid);
          state[r].z[j].x[e] = __uint_as_float(bits[0]);
        });
  };
  if (states.dtype == DType::kFloat32) return load([](auto&&... all) { load_if(all...); });
  load([](auto&&... all) { load_half_if(all...); });
#pragma unroll
  for (int i = 0; i < kRows * kKeyFrags; ++i) {
    Frag16& frag = state[i / kKeyFrags].z[i % kKeyFrags];
    frag = make_frag([&](int e) {
      const uint32_t bits = __float_as_uint(frag.x[e]);
      return states.dtype == DType::kFloat16 ? unpack<__half>(bits).x
                                             : unpack<__nv_bfloat16>(bits).x;
    });
  }
}

template <class P, int kKeyFrags, int kRows>
__device__ __forceinline__ void store_rows(const StateRows<P, kKeyFrags> (&state)[kRows],
                                           const RuleProblem& p, const View<4>& states,
                                           const MatrixRows& rows) {
  const auto store = [&](auto store_one) {
    for_each_state_element<kRows, kKeyFrags>(
        p, states, rows, [&](int r, int j, int e, char* address, bool valid) {
          store_one(address, state[r].z[j].x[e] * state[r].unshift()[e], valid);
        });
  };
  if (states.dtype == DType::kFloat32) {
    return store([](char* address, float value, bool valid) {
      store_if<1>(address, {__float_as_uint(value)}, valid);
    });
  }
  store([&](char* address, float value, bool valid) {
    const uint32_t half = pack<__half>(value, 0);
    store_half_if(address, states.dtype == DType::kFloat16 ? half : pack<__nv_bfloat16>(value, 0),
                  valid);
  });
}

}  // namespace gdn::cuda::portable
