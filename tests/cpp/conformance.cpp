#include "conformance.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace gdn::support {
namespace {

constexpr int kPrintedFailures = 2;

bool hopper_must_take_qkv(const ForwardCase& given) {
  const auto& formats = given.formats;
  const int64_t key_dim = given.k.shape[3];
  return formats.q.dtype != GDN_FLOAT32 && formats.k.dtype == formats.q.dtype &&
         formats.v.dtype == formats.q.dtype && key_dim <= 128 && key_dim % 4 == 0 &&
         given.v.shape[3] % 8 == 0;
}

// Whether rows are contiguous, aligned to 16 bytes and made of whole 16-byte pieces, and no stride
// is negative.
bool has_whole_rows(const gdn_tensor* tensor) {
  if (tensor == nullptr) return true;
  const int64_t per_piece = 16 / bytes_of(tensor->dtype);
  const auto is_whole = [=](int64_t elements) {
    return elements >= 0 && elements % per_piece == 0;
  };
  return tensor->strides[3] == 1 && is_whole(tensor->shape[3]) &&
         std::all_of(tensor->strides, tensor->strides + 3, is_whole) &&
         reinterpret_cast<uintptr_t>(tensor->data) % 16 == 0;
}

// With channel gates, the forward pass needs whole rows in every tensor of tokens.
bool hopper_must_take_channels(const ForwardCase& c, const gdn_chunk_gated_delta_rule_args& args) {
  const auto is_bfloat16 = [](const gdn_tensor* tensor) { return tensor->dtype == GDN_BFLOAT16; };
  return std::ranges::all_of(std::array{args.q, args.k, args.v}, is_bfloat16) &&
         args.g->dtype != GDN_FLOAT16 && c.k.shape[3] <= 128 &&
         std::ranges::all_of(std::array{args.q, args.k, args.v, args.g, args.o}, has_whole_rows);
}

bool hopper_must_accept(const ForwardCall& call) {
  if (call.inputs.has_channel_gates()) return hopper_must_take_channels(call.inputs, call.args);
  const auto& formats = call.inputs.formats;
  return hopper_must_take_qkv(call.inputs) && formats.o == Layout::kDense &&
         formats.final_state == Layout::kDense;
}

bool hopper_must_accept(const BackwardCall& call) {
  const auto& args = call.args;
  const ForwardCase& c = call.forward.inputs;
  if (c.has_channel_gates()) return hopper_must_take_qkv(c);
  const int64_t units_of_a_key_head = c.v.shape[2] / c.q.shape[2] * ((c.v.shape[3] + 127) / 128);
  return hopper_must_take_qkv(c) && units_of_a_key_head <= 16 &&
         (args.d_o == nullptr || args.d_o->dtype == args.forward->q->dtype) &&
         std::ranges::all_of(std::array{args.d_q, args.d_k, args.d_v, args.d_initial_state},
                             has_whole_rows);
}

bool hopper_must_accept(const ServingCall& call) {
  if (call.inputs.has_channel_gates())
    return call.inputs.op == Operator::kRecurrent ||
           hopper_must_take_channels(call.inputs, call.chunked);
  return hopper_must_take_qkv(call.inputs) && call.inputs.formats.o == Layout::kDense &&
         has_whole_rows(call.chunked.final_state);
}

// Puts the case's name in front of any error that `work` throws.
template <class Work>
auto naming_errors(const std::string& name, Work work) {
  try {
    return work();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(text(name, ": ", error.what()));
  }
}

}  // namespace

void Conformance::SetUp() {
  if (target().device == GDN_DEVICE_CPU) return;
  static const int capability = gpu_count() == 0 ? 0 : describe_gpu(0).capability;
  if (is_hopper() ? capability != 90 : capability < 80) GTEST_SKIP() << "no GPU for this back end";
}

Target Conformance::target() {
  return {GetParam(), is_for_device(GetParam(), GDN_DEVICE_CPU) ? GDN_DEVICE_CPU : 0};
}

Target Conformance::target(Operator op) {
  return is_hopper() && op == Operator::kRecurrent ? Target{GDN_BACKEND_PORTABLE, 0} : target();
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

bool Conformance::accepts(const Call& call, bool by_hopper_too, const std::string& name) {
  gdn_plan plan{};
  plan.struct_size = sizeof plan;
  const gdn_status status = call.try_plan(plan);
  const bool may_decline = is_hopper() && !by_hopper_too;
  if (status != GDN_OK && !(status == GDN_UNSUPPORTED && may_decline))
    expect({0, gdn_last_error()}, name);
  return status == GDN_OK;
}

std::optional<ForwardOutputs> Conformance::check(ForwardCase given, const std::string& label,
                                                 double half_tolerance) {
  const std::string name = text(label, label.empty() ? "" : " ", given.summary());
  const double tolerance = given.tolerance() == kHalfTolerance ? half_tolerance : given.tolerance();
  return naming_errors(name, [&]() -> std::optional<ForwardOutputs> {
    ForwardCall call(std::move(given), target());
    if (!accepts(call, hopper_must_accept(call), name)) return std::nullopt;
    call.run();
    expect(call.verify(reference::forward(call.inputs), tolerance), name);
    return call.outputs();
  });
}

std::optional<Gradients> Conformance::check(BackwardCase given, const std::string& label) {
  const std::string name = text(label, label.empty() ? "" : " ", given.summary());
  return naming_errors(name, [&]() -> std::optional<Gradients> {
    BackwardCall call(std::move(given), target());
    if (!accepts(call, hopper_must_accept(call), name)) return std::nullopt;
    const Gradients expected = call.expected();
    call.run();
    expect(call.verify(expected), name);
    if (call.forward.plan().saved_bytes > 0) {
      call.use_saved();
      call.run_step();
      expect(call.verify(expected), "saved " + name);
    }
    return call.outputs();
  });
}

std::optional<ForwardOutputs> Conformance::check(ServingCase given, const std::string& label) {
  const std::string name = text(label, label.empty() ? "" : " ", given.summary());
  const Target where = target(given.op);
  return naming_errors(name, [&]() -> std::optional<ForwardOutputs> {
    ServingCall call(std::move(given), where);
    if (!accepts(call, hopper_must_accept(call), name)) return std::nullopt;
    call.run();
    expect(call.verify(), name);
    return call.outputs();
  });
}

void Conformance::check_impossible(ServingCase given, const std::string& argument) {
  const Target where = target(given.op);
  ServingCall call(std::move(given), where);
  if (where.device != GDN_DEVICE_CPU) {
    if (!accepts(call, hopper_must_accept(call), argument)) return;
    call.run();
    EXPECT_TRUE(std::ranges::any_of(call.outputs().o.values, [](double x) {
      return std::isnan(x);
    })) << argument;
    EXPECT_EQ(call.stray_write(), "") << argument;
    return;
  }

  expect_refusal(call, argument);
}

void Conformance::expect_refusal(Call& call, const std::string& argument) {
  call.provide_workspace();
  ASSERT_EQ(call.try_run(), GDN_INVALID_ARGUMENT) << argument;
  EXPECT_TRUE(std::string(gdn_last_error()).starts_with(argument + ": got")) << gdn_last_error();
  for (const auto& [name, tensor] : call.tensors) EXPECT_TRUE(tensor.is_unchanged()) << name;
}

void Conformance::check(Stage stage, const StageCase& given, const std::string& label) {
  const std::string name = text(name_of(stage), ' ', label, ' ', given.summary());
  naming_errors(name, [&] {
    StageCall call(stage, given, target());
    call.run();
    expect(call.verify(), name);
  });
}

void Conformance::check_stages(const StageCase& given, const std::string& label) {
  for (const Stage stage : kStages) check(stage, given, label);
}

ForwardOutputs Conformance::run(ForwardCase given) {
  ForwardCall call(std::move(given), target());
  call.run();
  return call.outputs();
}

ForwardOutputs Conformance::run(ServingCase given) {
  const Target where = target(given.op);
  ServingCall call(std::move(given), where);
  call.run();
  return call.outputs();
}

Gradients Conformance::run(BackwardCase given) {
  BackwardCall call(std::move(given), target());
  call.use_saved();
  call.run_step();
  return call.outputs();
}

void Conformance::expect(const Verdict& verdict, const std::string& label) {
  if (verdict.failure.empty() || failures_++ >= kPrintedFailures) return;
  ADD_FAILURE_AT("case", -1) << label << ": " << verdict.failure;
}

}  // namespace gdn::support
