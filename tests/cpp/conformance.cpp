#include "conformance.hpp"

#include <utility>

namespace gdn::support {
namespace {

constexpr int kPrintedFailures = 2;

bool hopper_must_accept(const ForwardCase& given) {
  const auto& formats = given.formats;
  const int64_t key_dim = given.k.shape[3];
  return formats.q.dtype != GDN_FLOAT32 && formats.k.dtype == formats.q.dtype &&
         formats.v.dtype == formats.q.dtype && key_dim <= 128 && key_dim % 4 == 0 &&
         given.v.shape[3] % 8 == 0 && formats.o == Layout::kDense &&
         formats.final_state == Layout::kDense;
}

}  // namespace

void Conformance::SetUp() {
  if (GetParam() == GDN_BACKEND_CPU) return;
  static const int capability = gpu_count() == 0 ? 0 : describe_gpu(0).capability;
  if (is_hopper() ? capability != 90 : capability < 80) GTEST_SKIP() << "no GPU for this back end";
}

Target Conformance::target() {
  return {GetParam(), GetParam() == GDN_BACKEND_CPU ? GDN_DEVICE_CPU : 0};
}

std::vector<gdn_dtype> Conformance::dtypes() {
  std::vector<gdn_dtype> taken = kFloatTypes;
  if (is_hopper()) std::erase(taken, GDN_FLOAT32);
  return taken;
}

std::vector<gdn_dtype> Conformance::main_dtypes() {
  std::vector<gdn_dtype> taken = dtypes();
  std::erase(taken, GDN_FLOAT16);
  return taken;
}

bool Conformance::accepts(const ForwardCall& call) {
  gdn_plan plan{};
  plan.struct_size = sizeof plan;
  const gdn_status status = call.try_plan(plan);
  const bool may_decline = is_hopper() && !hopper_must_accept(call.inputs);
  if (status != GDN_OK && !(status == GDN_UNSUPPORTED && may_decline)) {
    expect({0, gdn_last_error()}, call.inputs.summary());
  }
  return status == GDN_OK;
}

std::optional<ForwardOutputs> Conformance::check(ForwardCase given, const std::string& label,
                                                 double half_tolerance) {
  const std::string name = text(label, label.empty() ? "" : " ", given.summary());
  const double tolerance = given.tolerance() == kHalfTolerance ? half_tolerance : given.tolerance();
  try {
    ForwardCall call(std::move(given), target());
    if (!accepts(call)) return std::nullopt;
    call.run();
    expect(call.verify(reference::forward(call.inputs), tolerance), name);
    return call.outputs();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(text(name, ": ", error.what()));
  }
}

void Conformance::check(Stage stage, const StageCase& given, const std::string& label) {
  const std::string name = text(name_of(stage), ' ', label, ' ', given.summary());
  try {
    StageCall call(stage, given, target());
    call.run();
    expect(call.verify(), name);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(text(name, ": ", error.what()));
  }
}

void Conformance::check_stages(const StageCase& given, const std::string& label) {
  for (const Stage stage : kStages) check(stage, given, label);
}

ForwardOutputs Conformance::run(ForwardCase given) {
  ForwardCall call(std::move(given), target());
  call.run();
  return call.outputs();
}

void Conformance::expect(const Verdict& verdict, const std::string& label) {
  if (verdict.failure.empty() || failures_++ >= kPrintedFailures) return;
  ADD_FAILURE_AT("case", -1) << label << ": " << verdict.failure;
}

}  // namespace gdn::support
