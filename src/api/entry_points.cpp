// The exported functions. Each operation validates, chooses a back end, then plans or runs.
#include <cstdio>
#include <exception>
#include <iterator>
#include <memory>

#include "api/backend_choice.hpp"
#include "api/backends.hpp"
#include "core/error.hpp"
#include "core/sized_struct.hpp"
#include "core/validate.hpp"
#include "gated_delta/gated_delta.h"

namespace gdn {
namespace {

thread_local char last_error[512];

gdn_status report(gdn_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

template <class Body>
gdn_status guarded(Body body) noexcept {
  try {
    body();
    return GDN_OK;
  } catch (const Error& error) {
    return report(error.status(), error.what());
  } catch (const std::exception& error) {
    return report(GDN_RUNTIME_ERROR, error.what());
  }
}

gdn_context read_context(const gdn_context* given) {
  if (given == nullptr) return {};
  const gdn_context context = read_struct("context", given);
  if (gdn_backend_name(context.backend) == nullptr) {
    reject("context.backend", "got ", context.backend, ", expected a GDN_BACKEND_ value");
  }
  if (context.threads < 0 || context.threads > cpu::kMaxThreads) {
    reject("context.threads", "got ", context.threads, ", expected 0 to ", cpu::kMaxThreads);
  }
  return context;
}

// What the caller must supply: the back end's need, and room to align any address.
template <class Backends, class Problem>
size_t planned_bytes(const Backends& backends, gdn_backend backend, const Call<Problem>& call) {
  const size_t bytes =
      call.has_output_elements ? backends.workspace_bytes(backend, call.problem) : 0;
  return bytes == 0 ? 0 : bytes + kWorkspaceAlignment - 1;
}

void* aligned_workspace(gdn_context context, size_t planned) {
  if (planned == 0) return nullptr;
  if (context.workspace == nullptr) {
    reject("context.workspace", "got null, expected ", planned, " bytes");
  }
  if (context.workspace_bytes < planned) {
    reject("context.workspace_bytes", "got ", context.workspace_bytes, ", expected at least ",
           planned);
  }
  return std::align(kWorkspaceAlignment, 1, context.workspace, context.workspace_bytes);
}

template <class Args>
gdn_status run(const Args* args, const gdn_context* given_context) {
  return guarded([&] {
    const gdn_context context = read_context(given_context);
    const auto call = validate(read_struct("args", args), Purpose::kRun);
    with_backends_of(call.device, context, [&](const auto& backends) {
      const auto candidates = backends.candidates(call.problem);
      const gdn_backend backend = choose_backend(candidates, context.backend).chosen->backend;
      void* workspace = aligned_workspace(context, planned_bytes(backends, backend, call));
      if (call.has_output_elements) backends.run(backend, call.problem, workspace);
    });
  });
}

template <class Args>
gdn_status plan(const Args* args, const gdn_context* given_context, gdn_plan* destination) {
  return guarded([&] {
    const gdn_context context = read_context(given_context);
    gdn_plan result = read_struct("plan", destination);
    const auto call = validate(read_struct("args", args), Purpose::kPlan);
    with_backends_of(call.device, context, [&](const auto& backends) {
      const auto candidates = backends.candidates(call.problem);
      const Choice choice = choose_backend(candidates, context.backend);
      result.backend = choice.chosen->backend;
      result.workspace_bytes = planned_bytes(backends, result.backend, call);
      result.saved_bytes = call.saved_bytes;
      explain(choice, candidates, result.reason);
    });
    write_struct(result, destination);
  });
}

}  // namespace
}  // namespace gdn

const char* gdn_version() { return GDN_VERSION; }

const char* gdn_last_error() { return gdn::last_error; }

const char* gdn_backend_name(gdn_backend backend) {
  const bool known = backend >= 0 && backend < std::ssize(gdn::kBackendNames);
  return known ? gdn::kBackendNames[backend] : nullptr;
}

#define GDN_DEFINE_OPERATION(name)                                                              \
  gdn_status name(const name##_args* args, const gdn_context* context) {                        \
    return gdn::run(args, context);                                                             \
  }                                                                                             \
  gdn_status name##_plan(const name##_args* args, const gdn_context* context, gdn_plan* plan) { \
    return gdn::plan(args, context, plan);                                                      \
  }

GDN_DEFINE_OPERATION(gdn_chunk_gated_delta_rule)
GDN_DEFINE_OPERATION(gdn_chunk_gated_delta_rule_backward)
GDN_DEFINE_OPERATION(gdn_fused_recurrent_gated_delta_rule)
GDN_DEFINE_OPERATION(gdn_causal_conv1d)
GDN_DEFINE_OPERATION(gdn_causal_conv1d_backward)
GDN_DEFINE_OPERATION(gdn_gated_rms_norm)
GDN_DEFINE_OPERATION(gdn_gated_rms_norm_backward)
GDN_DEFINE_OPERATION(gdn_chunk_cumsum)
GDN_DEFINE_OPERATION(gdn_chunk_wy_matrix)
GDN_DEFINE_OPERATION(gdn_recompute_w_u)
GDN_DEFINE_OPERATION(gdn_chunk_fwd_h)
GDN_DEFINE_OPERATION(gdn_chunk_fwd_o)
