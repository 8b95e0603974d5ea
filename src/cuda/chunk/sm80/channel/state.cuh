// StateRows whose loads and stores are loops over parts. Unrolled, as for scalar gates, they would
// be most of a kernel's code, and their addresses would crowd the preparers out of the registers.
#pragma once

#include "cuda/chunk/sm80/transfer.cuh"

namespace gdn::cuda::portable {

template <class P, int kKeyFrags>
struct ChannelState : StateRows<P, kKeyFrags> {
  // Calls function(fragment, first key) for each fragment, or at least those that hold keys.
  template <class Function>
  __device__ __forceinline__ void for_each_frag(int key_dim, Function function) {
#pragma unroll
    for (int j = 0; j < kKeyFrags; ++j) {
      // The branch also keeps the compiler from forming operands far ahead, for which a large
      // state leaves no registers.
      if (kKeyFrags > 8 && j % 2 == 0 && j * kFragSide >= key_dim) break;
      function(this->z[j], j * kFragSide);
    }
  }
};

__device__ __forceinline__ Frag16 either(bool first, Frag16 a, Frag16 b) {
  return make_frag([&](int e) { return first ? +a.x[e] : +b.x[e]; });
}

// Registers have no index, so these two pick a part by comparing its number with every fragment's.
template <class P, int kKeyFrags>
__device__ __forceinline__ void load_rows(ChannelState<P, kKeyFrags> (&only)[1],
                                          const RuleProblem& p, const View<4>& states,
                                          const MatrixRows& rows) {
  auto& state = only[0];
  constexpr int kPartFrags = 4;  // each part waits for its loads
#pragma unroll 1
  for (int first = 0; first * kFragSide < p.key_dim; first += kPartFrags) {
    StateRows<P, kPartFrags> part;
    load_state(part, p, pinned(states), rows, first * kFragSide);
#pragma unroll
    for (int j = 0; j < kKeyFrags; ++j)
      state.z[j] = either(j - j % kPartFrags == first, part.z[j % kPartFrags], state.z[j]);
  }
}

template <class P, int kKeyFrags>
__device__ __forceinline__ void store_rows(const ChannelState<P, kKeyFrags> (&only)[1],
                                           const RuleProblem& p, const View<4>& states,
                                           const MatrixRows& rows) {
  const auto& state = only[0];
#pragma unroll 1
  for (int first = 0; first * kFragSide < p.key_dim; ++first) {
    StateRows<P, 1> part{{state.z[0]}};
#pragma unroll
    for (int j = 1; j < kKeyFrags; ++j) part.z[0] = either(j == first, state.z[j], part.z[0]);
    store_state(part, p, pinned(states), rows, first * kFragSide);
  }
}

}  // namespace gdn::cuda::portable
