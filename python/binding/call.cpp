#include "call.hpp"

#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <string>
#include <utility>

namespace gdn::python {
namespace {

namespace ffi = tvm::ffi;

// `kind` names the Python exception. TVM_FFI_THROW would also symbolise a C++ backtrace, which is
// slow and says nothing about a bad argument.
[[noreturn]] void fail(const char* kind, const std::string& message) {
  throw ffi::Error(kind, message, std::string());
}

gdn_backend to_backend(ffi::AnyView argument) {
  const ffi::String name = argument.try_cast<ffi::String>().value_or("");
  for (gdn_backend backend = 0; gdn_backend_name(backend) != nullptr; ++backend) {
    if (name == gdn_backend_name(backend)) {
      return backend;
    }
  }
  fail("ValueError", "backend: not the name of a back end");
}

// Zero for any other type, which the library refuses under the argument's name.
gdn_dtype to_dtype(DLDataType dtype) {
  const auto is = [dtype](int code, int bits) { return dtype.code == code && dtype.bits == bits; };
  if (is(kDLBfloat, 16)) return GDN_BFLOAT16;
  if (is(kDLFloat, 16)) return GDN_FLOAT16;
  if (is(kDLFloat, 32)) return GDN_FLOAT32;
  if (is(kDLInt, 32)) return GDN_INT32;
  if (is(kDLInt, 64)) return GDN_INT64;
  if (is(kDLUInt, 8) || is(kDLBool, 8)) return GDN_UINT8;
  return 0;
}

int32_t to_device(DLDevice device) {
  if (device.device_type == kDLCPU) return GDN_DEVICE_CPU;
  if (device.device_type == kDLCUDA) return device.device_id;
  fail("ValueError", "tensors must be on the CPU or a CUDA device");
}

}  // namespace

Call::Call(ffi::PackedArgs packed) : packed_(packed) {
  plan_only_ = next().cast<bool>();
  context_.struct_size = sizeof(context_);
  context_.threads = next().cast<int32_t>();
  context_.backend = to_backend(next());
}

gdn_tensor* Call::tensor() {
  const ffi::AnyView argument = next();
  if (argument == nullptr) {
    return nullptr;
  }
  const DLTensor& source = *argument.cast<DLTensor*>();
  device_ = source.device;
  gdn_tensor& view = tensors_.at(tensor_count_++);
  view.data = static_cast<std::byte*>(source.data) + source.byte_offset;
  view.dtype = to_dtype(source.dtype);
  view.device = to_device(source.device);
  view.rank = source.ndim;
  const int32_t kept = std::min<int32_t>(source.ndim, GDN_MAX_RANK);
  std::copy_n(source.shape, kept, view.shape);
  std::copy_n(source.strides, kept, view.strides);
  return &view;
}

const gdn_tensor* Call::rows() {
  gdn_tensor* view = tensor();
  while (view != nullptr && view->rank > 0 && view->rank < 4) {
    const int32_t last = view->rank++;
    view->shape[last] = std::exchange(view->shape[last - 1], 1);
    view->strides[last] = view->strides[last - 1];
  }
  return view;
}

const float* Call::number() {
  const ffi::AnyView argument = next();
  if (argument == nullptr) {
    return nullptr;
  }
  number_ = argument.cast<float>();
  return &number_;
}

const int64_t* Call::slot() {
  const ffi::AnyView argument = next();
  if (argument == nullptr) {
    return nullptr;
  }
  slot_ = argument.cast<int64_t>();
  return &slot_;
}

int64_t Call::integer() { return next().cast<int64_t>(); }

int32_t Call::flag() { return next().cast<bool>() ? 1 : 0; }

ffi::AnyView Call::next() {
  if (next_ >= packed_.size()) {
    fail("TypeError", "too few arguments");
  }
  return packed_[next_++];
}

void Call::check(gdn_status status) {
  if (status != GDN_OK) {
    fail(status == GDN_RUNTIME_ERROR ? "RuntimeError" : "ValueError", gdn_last_error());
  }
}

ffi::Any Call::describe(const gdn_plan& plan) {
  return ffi::Tuple<ffi::String, ffi::String, int64_t, int64_t>(
      gdn_backend_name(plan.backend), plan.reason, static_cast<int64_t>(plan.workspace_bytes),
      static_cast<int64_t>(plan.saved_bytes));
}

void* Call::stream() const { return TVMFFIEnvGetStream(device_.device_type, device_.device_id); }

void Call::adopt(const gdn_plan& plan) {
  context_.backend = plan.backend;
  if (plan.workspace_bytes > 0) {
    const auto bytes = static_cast<int64_t>(plan.workspace_bytes);
    workspace_ = ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, ffi::ShapeView(&bytes, 1),
                                           DLDataType{kDLUInt, 8, 1}, device_);
    context_.workspace = workspace_.data_ptr();
    context_.workspace_bytes = plan.workspace_bytes;
  }
}

}  // namespace gdn::python
