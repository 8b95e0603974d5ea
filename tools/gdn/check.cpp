#include <cstdio>

#include "gdn/commands.hpp"
#include "support/forward_case.hpp"
#include "support/stage_case.hpp"

namespace gdn::tool {
namespace {

using namespace support;

template <class AnyCall>
bool report(const char* operation, gdn_dtype dtype, AnyCall&& call) {
  gdn_plan plan{};
  plan.struct_size = sizeof plan;
  if (call.try_plan(plan) == GDN_UNSUPPORTED) return true;  // not this back end's job
  call.run();
  const Verdict verdict = call.verify();
  std::printf("  %-9s %-23s %s  error %.1e  %s%s\n", gdn_backend_name(plan.backend), operation,
              name_of(dtype), verdict.error,
              verdict.failure.empty() ? "ok" : "WRONG: ", verdict.failure.c_str());
  return verdict.failure.empty();
}

bool check_backend(Target target) {
  bool right = true;
  for (const gdn_dtype dtype : {GDN_FLOAT32, GDN_BFLOAT16, GDN_FLOAT16}) {
    const ForwardCase packed_batch(dtype, packed({1000, 0, 1, 130}));
    right &= report("chunk_gated_delta_rule", dtype, ForwardCall(packed_batch, target));
    const StageCase stages(dtype, {2, 200, 2, 64, 128});
    for (const Stage stage : kStages) {
      right &= report(name_of(stage), dtype, StageCall(stage, stages, target));
    }
  }
  return right;
}

}  // namespace

bool check() {
  bool right = true;
  for (const int device : usable_devices()) {
    std::printf("%s\n", describe_device(device).c_str());
    for (const gdn_backend backend : {GDN_BACKEND_CPU, GDN_BACKEND_PORTABLE, GDN_BACKEND_HOPPER}) {
      right &= check_backend({backend, device});
    }
  }
  return right;
}

}  // namespace gdn::tool
