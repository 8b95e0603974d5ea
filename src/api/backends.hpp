// The table of back ends. For each type of problem, a back end that has the operation says why it
// declines (null if it does not), how much workspace it needs, and runs it.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>

#include "core/error.hpp"
#include "core/problem.hpp"
#include "cpu/backend.hpp"
#include "cuda/backends.hpp"

namespace gdn {

#ifdef GDN_WITH_CUDA
inline constexpr bool kWithCuda = true;
#else
inline constexpr bool kWithCuda = false;
#endif

enum class DeviceKind { kCpu, kCuda };

// Where one call runs. While it lives, a CUDA device is the calling thread's current one.
class Site {
 public:
  Site(int device, const gdn_context& context) : device_(device), stream_(context.stream) {
    if (kind() == DeviceKind::kCpu) {
      cpu_.emplace(context.threads);
      return;
    }
#ifdef GDN_WITH_CUDA
    guard_.emplace(device);
#else
    fail(GDN_UNSUPPORTED, "got tensors on cuda:", device,
         ", but this build of gated-delta has no CUDA: " GDN_NO_CUDA_REASON);
#endif
  }

  DeviceKind kind() const {
    return device_ == GDN_DEVICE_CPU ? DeviceKind::kCpu : DeviceKind::kCuda;
  }
  int device() const { return device_; }
  const cpu::Backend& cpu() const { return *cpu_; }  // NOLINT(bugprone-unchecked-optional-access)
  cuda::Launch launch(void* workspace) const {
    return {.device = device_, .stream = stream_, .workspace = workspace};
  }

 private:
  int device_;
  void* stream_;
  std::optional<cpu::Backend> cpu_;
#ifdef GDN_WITH_CUDA
  std::optional<cuda::DeviceGuard> guard_;
#endif
};

// A back end has an operation if it declares run() for the problem. It must then declare the other
// functions as well, or the table does not compile.

struct CpuKernels {
  template <class Problem>
  static constexpr bool kHas = requires(const cpu::Backend& cpu, Problem p) {
    cpu.run(p, nullptr);
  };

  static std::string description(const auto& /*p*/, const Site& site) {
    return site.cpu().description();
  }
  static const char* declines(const auto& p, const Site& site) { return site.cpu().declines(p); }
  static size_t workspace_bytes(const auto& p, const Site& site) {
    return site.cpu().workspace_bytes(p);
  }
  static void run(const auto& p, const Site& site, void* workspace) {
    site.cpu().run(p, workspace);
  }
};

// The functions of the namespace gdn::cuda::`space`, which cuda/backends.hpp declares.
#define GDN_CUDA_KERNELS(Name, space)                                    \
  struct Name {                                                          \
    template <class Problem>                                             \
    static constexpr bool kHas = kWithCuda&& requires(Problem p) {       \
      cuda::space::run(p, cuda::Launch{});                               \
    };                                                                   \
    static std::string description(const auto& p, const Site& site) {    \
      return cuda::space::describe(p, site.device());                    \
    }                                                                    \
    static const char* declines(const auto& p, const Site& site) {       \
      return cuda::space::declines(p, site.device());                    \
    }                                                                    \
    static size_t workspace_bytes(const auto& p, const Site& /*site*/) { \
      return cuda::space::workspace_bytes(p);                            \
    }                                                                    \
    static void run(const auto& p, const Site& site, void* workspace) {  \
      cuda::space::run(p, site.launch(workspace));                       \
    }                                                                    \
  }

GDN_CUDA_KERNELS(PortableKernels, portable);
GDN_CUDA_KERNELS(HopperKernels, hopper);

// A row of the table. The functions are null if the back end lacks the operation.
template <class Problem>
struct Backend {
  gdn_backend id;
  const char* name;
  DeviceKind device;
  std::string (*description)(const Problem&, const Site&) = nullptr;
  const char* (*declines)(const Problem&, const Site&) = nullptr;
  size_t (*workspace_bytes)(const Problem&, const Site&) = nullptr;
  void (*run)(const Problem&, const Site&, void* workspace) = nullptr;
};

template <class Problem, class Kernels>
constexpr Backend<Problem> backend_row(gdn_backend id, const char* name, DeviceKind device) {
  if constexpr (Kernels::template kHas<Problem>) {
    return {id,
            name,
            device,
            Kernels::description,
            Kernels::declines,
            Kernels::workspace_bytes,
            Kernels::run};
  } else {
    return {id, name, device};
  }
}

// Fastest first. Every build has every row.
template <class Problem>
inline constexpr std::array kBackends = {
    backend_row<Problem, CpuKernels>(GDN_BACKEND_CPU, "cpu", DeviceKind::kCpu),
    backend_row<Problem, HopperKernels>(GDN_BACKEND_HOPPER, "hopper", DeviceKind::kCuda),
    backend_row<Problem, PortableKernels>(GDN_BACKEND_PORTABLE, "portable", DeviceKind::kCuda),
};

// The row of that number; null if there is none.
template <class Problem>
constexpr const Backend<Problem>* find_backend(gdn_backend id) {
  for (const Backend<Problem>& backend : kBackends<Problem>) {
    if (backend.id == id) return &backend;
  }
  return nullptr;
}

}  // namespace gdn
