// What the stages with wgmma share.
#pragma once

#include <cstdlib>

#include "cuda/primitives/sm90/tile.cuh"
#include "cuda/stages/kernel.cuh"
#include "cuda/stages/sm90/stages.hpp"

namespace gdn::cuda::hopper {

using portable::Floats;
using portable::GlobalMatrix;

template <int Rank>
bool has_float_rows(const View<Rank>& view, int columns) {
  return portable::is_vectorizable(view, DType::kFloat32, columns);
}

// The kernels step through the gates' tokens in 32 bits.
inline bool are_floats(const View<3>& gates) {
  return gates.dtype == DType::kFloat32 && std::abs(gates.stride[1]) < int64_t{1} << 28;
}

// shared_storage(). The shuffle keeps ptxas from reading its address from a special register again
// in every loop, which takes tens of cycles.
template <class Storage>
__device__ __forceinline__ Storage& settled_shared_storage() {
  const uint32_t address = shared_address(&shared_storage<Storage>());
  return *static_cast<Storage*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, address, 0)));
}

}  // namespace gdn::cuda::hopper
