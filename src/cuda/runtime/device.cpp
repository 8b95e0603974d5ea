#include <cudaTypedefs.h>

#include <string>

#include "core/error.hpp"
#include "cuda/backends.hpp"
#include "cuda/runtime/context.hpp"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda {
namespace {

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "querying the tensors' CUDA device");
  return value;
}

std::string release(int version) {
  return std::to_string(version / 1000) + '.' + std::to_string(version % 1000 / 10);
}

// What is wrong with the driver and what to do, or nothing if the driver did not cause `status`.
std::string driver_advice(cudaError_t status) {
  const bool needs_ptx = status == cudaErrorUnsupportedPtxVersion;
  if (status != cudaErrorInsufficientDriver && !needs_ptx) return "";
  int driver = 0;  // stays zero if there is none
  cudaDriverGetVersion(&driver);
  // Native code runs on every driver of the toolkit's major release. PTX needs its minor one too.
  const std::string needed = release(needs_ptx ? CUDART_VERSION : CUDART_VERSION / 1000 * 1000);
  if (driver == 0) {
    return ". No NVIDIA driver was found. Install one for CUDA " + needed +
           " or later; in a container, also pass the GPUs in";
  }
  return ". The NVIDIA driver is too old: it supports CUDA " + release(driver) +
         ", and this build of gated-delta needs " + needed +
         ". Update the driver, or build gated-delta on this machine with a toolkit (12.4 or later) "
         "that the driver supports";
}

// The driver's functions for contexts, which the runtime has no equivalent of.
struct Contexts {
  PFN_cuCtxGetCurrent_v4000 current;
  PFN_cuCtxSetCurrent_v4000 set_current;
  PFN_cuCtxGetId_v12000 id;
};

const Contexts& contexts() {
  static const Contexts functions{
      reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(driver_function("cuCtxGetCurrent")),
      reinterpret_cast<PFN_cuCtxSetCurrent_v4000>(driver_function("cuCtxSetCurrent")),
      reinterpret_cast<PFN_cuCtxGetId_v12000>(driver_function("cuCtxGetId"))};
  return functions;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  fail(GDN_RUNTIME_ERROR, action, " failed: ", cudaGetErrorString(status), driver_advice(status));
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding a CUDA device");
  return device;
}

void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 13000  // which deprecates the call that every 12.x has
  const auto status = cudaGetDriverEntryPointByVersion(name, &function, 12040, cudaEnableDefault);
#else
  const auto status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  check(status, "finding a function of the CUDA driver");
  return function;
}

uint64_t current_context_id() {
  unsigned long long id = 0;
  contexts().id(nullptr, &id);
  return id + 1;
}

int compute_capability(int device) {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
         attribute(cudaDevAttrComputeCapabilityMinor, device);
}

int multiprocessors(int device) { return attribute(cudaDevAttrMultiProcessorCount, device); }

int multiprocessors_of_context(int device) {
  thread_local uint64_t known_in = 0;
  thread_local int count = 0;
  if (known_in == current_context_id()) return count;
  count = multiprocessors(device);
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver >= 12040) {  // older ones have no green contexts
    const auto resource_of =
        reinterpret_cast<PFN_cuCtxGetDevResource_v12040>(driver_function("cuCtxGetDevResource"));
    CUcontext context = nullptr;
    contexts().current(&context);
    CUdevResource resource{};
    if (resource_of(context, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS)
      count = static_cast<int>(resource.sm.smCount);
  }
  known_in = current_context_id();
  return count;
}

size_t shared_memory_limit(int device) {
  return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
}

DeviceGuard::DeviceGuard(int device) {
  CUcontext context = nullptr;
  contexts().current(&context);
  if (context != nullptr && current_device() == device) return;
  check(cudaSetDevice(device), "selecting the tensors' CUDA device");
  callers_context_ = context;
  switched_ = true;
}

// cudaSetDevice(previous) would start a context on a GPU that the caller may never use.
DeviceGuard::~DeviceGuard() {
  if (switched_) contexts().set_current(static_cast<CUcontext>(callers_context_));
}

const char* portable::declines(int device) {
  return compute_capability(device) >= 80 ? nullptr : "it needs compute capability 8.0 or later";
}

}  // namespace gdn::cuda
