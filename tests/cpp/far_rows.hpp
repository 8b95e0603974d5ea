// Calls whose offsets overflow 32 bits, made from small cases that the oracle can judge.
#pragma once

#include <stdexcept>

#include "arrays.hpp"

namespace gdn::support {

// `source` is a call that holds more of this call's tensors, or null.
inline std::vector<Call::Tensor*> tensors_of(Call& call, Call* source) {
  std::vector<Call::Tensor*> all;
  for (auto& entry : call.tensors) all.push_back(&entry.second);
  if (source == nullptr) return all;
  for (auto& entry : source->tensors) {
    if (!entry.second.is_output) all.push_back(&entry.second);
  }
  return all;
}

// Runs a call whose tensors are dense with three rows along axis 0, after moving those rows 2^30
// elements apart, and moves the outputs back. The last row's offset overflows 32 bits.
inline void run_with_far_rows(Call& call, Call* source = nullptr) {
  constexpr int64_t kFar = int64_t{1} << 30;
  constexpr int64_t kSlotBytes = 1 << 20;  // holds one row of any tensor
  const int device = call.target.device;
  const std::vector<Call::Tensor*> tensors = tensors_of(call, source);
  const Memory memory = allocate(device, 2 * kFar * sizeof(float) + tensors.size() * kSlotBytes);
  std::map<Call::Tensor*, gdn_tensor> near;
  const auto move_rows = [&](const gdn_tensor& to, const gdn_tensor& from, int64_t elements) {
    const int64_t bytes = bytes_of(to.dtype);
    for (int row = 0; row < 3; ++row) {
      copy(device, static_cast<std::byte*>(to.data) + row * to.strides[0] * bytes,
           static_cast<std::byte*>(from.data) + row * from.strides[0] * bytes, elements * bytes);
    }
  };
  for (Call::Tensor* tensor : tensors) {
    std::byte* slot = memory.get() + near.size() * kSlotBytes;
    const gdn_tensor& original = near[tensor] = tensor->view;
    tensor->view.data = slot;
    tensor->view.strides[0] = kFar;
    move_rows(tensor->view, original, original.strides[0]);
  }
  call.run();
  for (const auto& [tensor, original] : near)
    move_rows(original, tensor->view, original.strides[0]);
}

inline constexpr int64_t kPeriod = 256;

inline void repeat_first_period(Array& array) {
  std::copy_n(array.values.begin(), array.size() / 2, &array(0, kPeriod));
}

// Two equal periods of tokens, within each of which the gates forget everything.
inline ForwardCase periodic_case() {
  ForwardCase c(GDN_BFLOAT16, {1, 2 * kPeriod, 32, 32});
  multiply(c.g, 4);
  for (Array* array : {&c.q, &c.k, &c.v, &c.g, &c.beta}) repeat_first_period(*array);
  return c;
}

// Runs a periodic case for 524,544 tokens, whose 32 heads pass 2^31 elements. Its outputs get the
// first and the last period.
inline void run_with_many_periods(Call& call, Call* source = nullptr) {
  constexpr int64_t kTokens = 524544;
  const int device = call.target.device;
  const auto bytes_of_rows = [](const gdn_tensor& view, int64_t rows) {
    return rows * view.strides[1] * bytes_of(view.dtype);
  };
  std::vector<Memory> memory;
  std::map<Call::Tensor*, std::byte*> short_outputs;
  for (Call::Tensor* tensor : tensors_of(call, source)) {
    gdn_tensor& view = tensor->view;
    if (view.shape[1] != 2 * kPeriod) continue;
    std::byte* rows = memory.emplace_back(allocate(device, bytes_of_rows(view, kTokens))).get();
    copy(device, rows, view.data, bytes_of_rows(view, kPeriod));
    for (int64_t done = kPeriod; done < kTokens; done *= 2) {
      copy(device, rows + bytes_of_rows(view, done), rows,
           bytes_of_rows(view, std::min(done, kTokens - done)));
    }
    if (tensor->is_output) short_outputs[tensor] = static_cast<std::byte*>(view.data);
    view.data = rows;
    view.shape[1] = kTokens;
  }
  call.context.workspace_bytes = call.plan().workspace_bytes;
  call.context.workspace =
      memory.emplace_back(allocate(device, call.context.workspace_bytes)).get();
  if (call.try_run() != GDN_OK) throw std::runtime_error(gdn_last_error());
  for (const auto& [tensor, to] : short_outputs) {
    const auto* rows = static_cast<const std::byte*>(tensor->view.data);
    const int64_t period = bytes_of_rows(tensor->view, kPeriod);
    copy(device, to, rows, period);
    copy(device, to + period, rows + (kTokens / kPeriod - 1) * period, period);
  }
}

}  // namespace gdn::support
