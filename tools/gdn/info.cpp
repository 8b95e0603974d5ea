#include <omp.h>
#include <sys/utsname.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "gdn/commands.hpp"
#include "harness/forward_case.hpp"

namespace gdn::tool {

using namespace support;

namespace {

// The error of a call on the first GPU, which says why there is none and what to do.
const char* why_no_gpu() {
  const gdn_tensor g{nullptr, GDN_FLOAT32, 0, 3, {1, 1, 1}, {1, 1, 1}};
  const gdn_chunk_cumsum_args args{sizeof args, &g, &g};
  gdn_plan plan{};
  plan.struct_size = sizeof plan;
  gdn_chunk_cumsum_plan(&args, nullptr, &plan);
  return gdn_last_error();
}

// Native code runs on GPUs of its major capability, from its minor one on.
const char* code_for(int capability) {
  std::istringstream architectures(GDN_ARCHITECTURES);  // such as "80 90a-real 120-virtual"
  for (std::string each; architectures >> each;) {
    const int built = std::stoi(each);
    if (!each.ends_with("-virtual") && built / 10 == capability / 10 && built <= capability)
      return "native code";
  }
  return capability >= 80 ? "no native code" : "too old";
}

std::string describe_device(int device) {
  if (device == GDN_DEVICE_CPU) return text(omp_get_max_threads(), " threads");
  const Gpu gpu = describe_gpu(device);
  return text(gpu.name, ", compute capability ", gpu.capability / 10, '.', gpu.capability % 10,
              ", ", gpu.multiprocessors, " SMs, ", code_for(gpu.capability));
}

}  // namespace

std::vector<int> usable_devices() {
  std::vector<int> devices = {GDN_DEVICE_CPU};
  for (int gpu = 0; gpu < gpu_count(); ++gpu) {
    if (describe_gpu(gpu).capability >= 80) devices.push_back(gpu);
  }
  return devices;
}

std::string device_name(int device) {
  return device == GDN_DEVICE_CPU ? "cpu" : text("cuda:", device);
}

bool print_machine() {
  std::printf("gated-delta %s, built with %s and %s\n", gdn_version(), GDN_COMPILER,
              describe_cuda().c_str());
#ifdef GDN_WITH_CUDA
  std::printf("GPU architectures: %s\n", GDN_ARCHITECTURES);
#endif
  utsname system{};
  uname(&system);
  std::string driver;
  std::ifstream("/sys/module/nvidia/version") >> driver;
  std::printf("%s %s on %s%s%s\n", system.sysname, system.release, system.machine,
              driver.empty() ? "" : ", NVIDIA driver ", driver.c_str());
  for (const char* name : {"GDN_BACKEND", "GDN_CPU_ISA", "CUDA_FORCE_PTX_JIT"}) {
    if (const char* value = std::getenv(name)) std::printf("%s=%s\n", name, value);
  }
  for (int device = GDN_DEVICE_CPU; device < gpu_count(); ++device)
    std::printf("%s: %s\n", device_name(device).c_str(), describe_device(device).c_str());
  return true;
}

bool info() {
  if (gpu_count() == 0) std::printf("A CUDA call would report: %s\n", why_no_gpu());
  for (int device = GDN_DEVICE_CPU; device < gpu_count(); ++device) {
    std::printf("\nchunk_gated_delta_rule on %s would take\n", device_name(device).c_str());
    for (const gdn_dtype dtype : {GDN_BFLOAT16, GDN_FLOAT32}) {
      const ForwardCall call(ForwardCase(dtype, {1, 1024, 1, 2}), {GDN_BACKEND_AUTO, device});
      gdn_plan plan{};
      plan.struct_size = sizeof plan;
      const std::string answer = call.try_plan(plan) == GDN_OK
                                     ? text(gdn_backend_name(plan.backend), " (", plan.reason, ')')
                                     : gdn_last_error();
      std::printf("  %s, K = V = 128: %s\n", name_of(dtype), answer.c_str());
    }
  }
  return true;
}

}  // namespace gdn::tool
