#pragma once

#include "support/call.hpp"

namespace gdn::support {

// Runs a call whose tensors are dense with three rows along axis 0, after moving those rows 2^30
// elements apart, and moves the outputs back. The last row's offset overflows 32 bits.
inline void run_with_far_rows(Call& call) {
  constexpr int64_t kFar = int64_t{1} << 30;
  constexpr int64_t kSlotBytes = 1 << 20;  // holds one row of any tensor
  const int device = call.target.device;
  const Memory memory =
      allocate(device, 2 * kFar * sizeof(float) + call.tensors.size() * kSlotBytes);
  std::map<std::string, gdn_tensor> near;
  const auto move_rows = [&](const gdn_tensor& to, const gdn_tensor& from, int64_t elements) {
    const int64_t bytes = bytes_of(to.dtype);
    for (int row = 0; row < 3; ++row) {
      copy(device, static_cast<std::byte*>(to.data) + row * to.strides[0] * bytes,
           static_cast<std::byte*>(from.data) + row * from.strides[0] * bytes, elements * bytes);
    }
  };
  for (auto& [name, tensor] : call.tensors) {
    std::byte* slot = memory.get() + near.size() * kSlotBytes;
    const gdn_tensor& original = near[name] = tensor.view;
    tensor.view.data = slot;
    tensor.view.strides[0] = kFar;
    move_rows(tensor.view, original, original.strides[0]);
  }
  call.run();
  for (auto& [name, tensor] : call.tensors)
    move_rows(near[name], tensor.view, near[name].strides[0]);
}

}  // namespace gdn::support
