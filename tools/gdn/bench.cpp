#include <algorithm>
#include <cstdio>
#include <functional>
#include <limits>
#include <numeric>

#include "gdn/commands.hpp"
#include "gdn/roofline.hpp"
#include "harness/forward_case.hpp"

namespace gdn::tool {
namespace {

using namespace support;

struct Workload {
  gdn_dtype dtype;
  ForwardSizes sizes;
};

// The head counts and sizes of Qwen3.5, one eighth of its largest model, and OLMo Hybrid.
std::vector<Workload> workloads(int device) {
  if (device == GDN_DEVICE_CPU) {
    return {{GDN_FLOAT32, {1, 512, 16, 32}},
            {GDN_BFLOAT16, {4, 256, 16, 32}},
            {GDN_FLOAT32, {1, 4096, 2, 8}},
            {GDN_FLOAT32, {1, 512, 30, 30, 96, 192}}};
  }
  return {{GDN_BFLOAT16, {1, 8192, 16, 32}},
          {GDN_BFLOAT16, {8, 1024, 16, 32}},
          {GDN_BFLOAT16, {1, 32768, 2, 8}},
          {GDN_BFLOAT16, {1, 4096, 30, 30, 96, 192}}};
}

double elements_of(const gdn_tensor& tensor) {
  return std::accumulate(tensor.shape, tensor.shape + tensor.rank, 1.0, std::multiplies());
}

struct Roofline {
  double bytes_per_second;
  double operations_per_second;

  // Each tensor moves once, and the recurrence takes 6 K V operations for a token of a head.
  double least_seconds(const ForwardCall& call) const {
    double bytes = 0;
    for (const auto& [name, tensor] : call.tensors) {
      bytes += elements_of(tensor.view) * bytes_of(tensor.view.dtype);
    }
    const double operations = 6 * elements_of(*call.args.v) * double(call.args.k->shape[3]);
    return std::max(bytes / bytes_per_second, operations / operations_per_second);
  }
};

Roofline measure_roofline(int device) {
  const double bandwidth = copy_bandwidth(device);
  std::printf(
      "roofline: every tensor moved once at %.0f GB/s (a 256 MiB copy, reads plus writes)\n",
      bandwidth * 1e-9);
  if (device != GDN_DEVICE_CPU) return {bandwidth, std::numeric_limits<double>::infinity()};
  const double rate = cpu_arithmetic_rate();
  std::printf(
      "  or, if slower, 6 K V operations a token and head at %.0f GFLOP/s (FMAs in registers)\n",
      rate * 1e-9);
  return {bandwidth, rate};
}

}  // namespace

bool bench() {
  const std::vector<int> devices = usable_devices();
  const int device = devices.size() > 1 ? devices[1] : devices[0];
  std::printf("\nchunk_gated_delta_rule on %s\n", device_name(device).c_str());
  const Roofline roofline = measure_roofline(device);
  std::printf("error: the worst head's relative RMS against the float64 token loop\n\n");
  std::printf("%-32s %-9s %10s %9s %9s\n", "problem", "back end", "median us", "roofline", "error");

  bool right = true;
  for (const auto& [dtype, sizes] : workloads(device)) {
    ForwardCall call(ForwardCase(dtype, sizes), {GDN_BACKEND_AUTO, device});
    const double seconds = median_seconds(call.stream, [&] { call.run(); });
    const Verdict verdict = call.verify();
    std::printf("%-32s %-9s %10.1f %8.0f%% %9.1e  %s%s\n", call.inputs.summary().c_str(),
                gdn_backend_name(call.plan().backend), seconds * 1e6,
                100 * roofline.least_seconds(call) / seconds, verdict.error,
                verdict.failure.empty() ? "ok" : "WRONG: ", verdict.failure.c_str());
    right &= verdict.failure.empty();
  }
  return right;
}

}  // namespace gdn::tool
