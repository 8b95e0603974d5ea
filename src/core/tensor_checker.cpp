#include "core/tensor_checker.hpp"

#include <algorithm>
#include <string>

#include "core/error.hpp"
#include "core/layout.hpp"

namespace gdn {
namespace {

// Stands in for null data, so that a tensor that was given is present() and counts as aligned.
alignas(kWorkspaceAlignment) char placeholder;

std::span<const int64_t> shape(const gdn_tensor& t) { return {t.shape, t.shape + t.rank}; }
std::span<const int64_t> strides(const gdn_tensor& t) { return {t.strides, t.strides + t.rank}; }

bool is_empty(const gdn_tensor& t) {
  return std::find(t.shape, t.shape + t.rank, 0) != t.shape + t.rank;
}

std::string list(std::span<const int64_t> numbers) {
  std::string text;
  for (const int64_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "[" + text + "]";
}

std::string dtype_name(gdn_dtype dtype) {
  constexpr std::array kNames = {"float32", "bfloat16", "float16", "int32", "int64"};
  if (dtype < GDN_FLOAT32 || dtype > GDN_INT64) return std::to_string(dtype) + " (unknown)";
  return kNames[dtype - GDN_FLOAT32];
}

std::string device_name(int device) {
  return device == GDN_DEVICE_CPU ? "cpu" : "cuda:" + std::to_string(device);
}

}  // namespace

const int64_t* shape_of(const Argument& argument, int rank) {
  const auto& [name, tensor, axes] = argument;
  if (tensor == nullptr) reject(name, "got null, expected a tensor ", axes);
  if (tensor->rank != rank)
    reject(name, "got rank ", tensor->rank, ", expected ", rank, ": ", axes);
  return tensor->shape;
}

void TensorChecker::check_shape(const Argument& argument, std::span<const int64_t> expected) {
  const int64_t* sizes = shape_of(argument, static_cast<int>(expected.size()));
  if (std::equal(expected.begin(), expected.end(), sizes)) return;
  reject(argument.name, "got shape ", list(shape(*argument.tensor)), ", expected ", argument.axes,
         " = ", list(expected));
}

void TensorChecker::check_floating(const Argument& argument) {
  const gdn_dtype dtype = argument.tensor->dtype;
  if (dtype == GDN_FLOAT32 || dtype == GDN_BFLOAT16 || dtype == GDN_FLOAT16) return;
  reject(argument.name, "got dtype ", dtype_name(dtype), ", expected float32, bfloat16 or float16");
}

void TensorChecker::check_integer(const Argument& argument) {
  const gdn_dtype dtype = argument.tensor->dtype;
  if (dtype == GDN_INT32 || dtype == GDN_INT64) return;
  reject(argument.name, "got dtype ", dtype_name(dtype), ", expected int32 or int64");
}

void TensorChecker::check_dtype(const Argument& argument, DTypeOf like) {
  const gdn_dtype dtype = argument.tensor->dtype;
  const gdn_dtype expected = like == kFloat32 ? GDN_FLOAT32 : like->tensor->dtype;
  if (dtype == expected) return;
  reject(argument.name, "got dtype ", dtype_name(dtype), ", expected ", dtype_name(expected),
         like == kFloat32 ? "" : std::string(", the dtype of ") + like->name);
}

void TensorChecker::check_device(const Argument& argument) const {
  const int own = argument.tensor->device;
  if (own < GDN_DEVICE_CPU) {
    reject(argument.name, "got device ", own, ", expected GDN_DEVICE_CPU or a CUDA ordinal");
  }
  if (count_ > 0 && own != device()) {
    reject(argument.name, "got device ", device_name(own), ", expected ", device_name(device()),
           ", the device of ", seen_[0].name);
  }
}

void TensorChecker::check_no_overlap(const Argument& output) const {
  const gdn_tensor& tensor = *output.tensor;
  if (!strides_nest(tensor)) {
    reject(output.name, "got strides ", list(strides(tensor)), " for shape ", list(shape(tensor)),
           ", expected an output that does not overlap itself");
  }
  if (tensor.data == nullptr) return;
  for (const Argument& other : std::span(seen_).first(count_)) {
    if (other.tensor->data == nullptr || is_empty(*other.tensor)) continue;
    if (plainly_overlap(tensor, *other.tensor)) {
      reject(output.name, "got memory that overlaps ", other.name, ", expected memory of its own");
    }
  }
}

void* TensorChecker::check_memory(const Argument& argument, bool is_output) {
  const gdn_tensor& tensor = *argument.tensor;
  check_device(argument);
  if (!is_empty(tensor)) {
    if (tensor.data == nullptr && purpose_ == Purpose::kRun) {
      reject(argument.name, "got null data, expected memory for shape ", list(shape(tensor)));
    }
    const int alignment = size_of(DType{tensor.dtype});
    if ((reinterpret_cast<uintptr_t>(tensor.data) & (alignment - 1)) != 0) {
      reject(argument.name, "got data at ", tensor.data, ", expected a multiple of ", alignment);
    }
    if (!is_addressable(tensor)) {
      reject(argument.name, "got strides ", list(strides(tensor)),
             ", expected elements less than 2^56 apart");
    }
    if (is_output) check_no_overlap(argument);
    has_output_elements_ |= is_output;
  }
  seen_.at(count_++) = argument;
  return tensor.data == nullptr ? &placeholder : tensor.data;
}

}  // namespace gdn
