// The exported functions. Each operation validates, chooses a back end, then plans or runs.
#include <array>
#include <cstdio>
#include <exception>
#include <memory>
#include <span>
#include <variant>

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

// The back end that runs a call, chosen among those that have its operation on its device.
template <class Problem>
class Selection {
 public:
  Selection(const Call<Problem>& call, const gdn_context& context)
      : call_(call), site_(call.device, context) {
    for (const Backend<Problem>& each : kBackends<Problem>) {
      if (each.run == nullptr || each.device != site_.kind()) continue;
      candidates_[count_++] = {each.id, each.declines(call.problem, site_)};
    }
    choice_ = choose_backend({candidates_.data(), count_}, context.backend);
    backend_ = find_backend<Problem>(choice_.chosen->backend);
  }

  gdn_backend id() const { return backend_->id; }

  // What the caller must supply: the back end's need, and room to align any address.
  size_t workspace_bytes() const {
    const size_t bytes =
        call_.has_output_elements ? backend_->workspace_bytes(call_.problem, site_) : 0;
    return bytes == 0 ? 0 : bytes + kWorkspaceAlignment - 1;
  }

  void write_reason(std::span<char> text) const {
    explain(choice_, {candidates_.data(), count_},
            backend_->description(call_.problem, site_).c_str(), text);
  }

  void run(void* workspace) const {
    if (call_.has_output_elements) backend_->run(call_.problem, site_, workspace);
  }

 private:
  const Call<Problem>& call_;
  Site site_;
  std::array<Candidate, kBackends<Problem>.size()> candidates_{};
  size_t count_ = 0;
  Choice choice_{};
  const Backend<Problem>* backend_ = nullptr;
};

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

// Calls use(call) with the one call that validation made.
template <class Problem, class Use>
void with_call(const Call<Problem>& call, Use use) {
  use(call);
}

template <class Scalar, class Channel, class Use>
void with_call(const RuleCall<Scalar, Channel>& call, Use use) {
  std::visit(use, call);
}

template <class Args>
gdn_status run(const Args* args, const gdn_context* given_context) {
  return guarded([&] {
    const gdn_context context = read_context(given_context);
    with_call(validate(read_struct("args", args), Purpose::kRun), [&](const auto& call) {
      const Selection selection(call, context);
      // On a GPU, the chunked operator needs a workspace only for its faster schedules.
      const bool goes_without = std::is_same_v<Args, gdn_chunk_gated_delta_rule_args> &&
                                call.device != GDN_DEVICE_CPU && context.workspace == nullptr;
      selection.run(goes_without ? nullptr
                                 : aligned_workspace(context, selection.workspace_bytes()));
    });
  });
}

template <class Args>
gdn_status plan(const Args* args, const gdn_context* given_context, gdn_plan* destination) {
  return guarded([&] {
    const gdn_context context = read_context(given_context);
    gdn_plan result = read_struct("plan", destination);
    with_call(validate(read_struct("args", args), Purpose::kPlan), [&](const auto& call) {
      const Selection selection(call, context);
      result.backend = selection.id();
      result.workspace_bytes = selection.workspace_bytes();
      result.saved_bytes = call.saved_bytes;
      selection.write_reason(result.reason);
    });
    write_struct(result, destination);
  });
}

}  // namespace
}  // namespace gdn

const char* gdn_version() { return GDN_VERSION; }

const char* gdn_last_error() { return gdn::last_error; }

const char* gdn_backend_name(gdn_backend backend) {
  if (backend == GDN_BACKEND_AUTO) return "auto";
  const auto* row = gdn::find_backend<gdn::RuleProblem>(backend);
  return row != nullptr ? row->name : nullptr;
}

const char* gdn_backend_device(gdn_backend backend) {
  const auto* row = gdn::find_backend<gdn::RuleProblem>(backend);
  if (row == nullptr) return nullptr;
  return row->device == gdn::DeviceKind::kCpu ? "cpu" : "cuda";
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
GDN_DEFINE_OPERATION(gdn_decode_step)
GDN_DEFINE_OPERATION(gdn_fold_log)
GDN_DEFINE_OPERATION(gdn_accept_drafts)
GDN_DEFINE_OPERATION(gdn_chunk_cumsum)
GDN_DEFINE_OPERATION(gdn_chunk_wy_matrix)
GDN_DEFINE_OPERATION(gdn_recompute_w_u)
GDN_DEFINE_OPERATION(gdn_chunk_fwd_h)
GDN_DEFINE_OPERATION(gdn_chunk_fwd_o)
