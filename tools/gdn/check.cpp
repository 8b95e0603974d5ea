#include <algorithm>
#include <cstdio>
#include <exception>
#include <functional>

#include "gdn/commands.hpp"
#include "harness/backends.hpp"
#include "harness/backward_case.hpp"
#include "harness/decode_case.hpp"
#include "harness/forward_case.hpp"
#include "harness/layer_case.hpp"
#include "harness/serving_case.hpp"
#include "harness/stage_case.hpp"

namespace gdn::tool {
namespace {

using namespace support;

enum class Result { kRight, kWrong, kDeclined, kFailed };

struct Outcome {
  Result result;
  std::string reason;  // empty if right
  double error = 0;
};

template <class AnyCall>
Outcome judge(AnyCall&& call) {
  gdn_plan plan{};
  plan.struct_size = sizeof plan;
  if (call.try_plan(plan) == GDN_UNSUPPORTED) return {Result::kDeclined, gdn_last_error()};
  if constexpr (requires { call.run_step(); }) {
    call.use_saved();
    call.run_step();
  } else {
    call.run();
  }
  const Verdict verdict = call.verify();
  return {verdict.failure.empty() ? Result::kRight : Result::kWrong, verdict.failure,
          verdict.error};
}

ForwardCase prompts(gdn_dtype dtype) { return ForwardCase(dtype, packed({1000, 0, 1, 130})); }

ForwardCase channels(gdn_dtype dtype) {
  return with_channel_gates(ForwardCase(dtype, packed({300, 0, 1, 70})), GateKind::kBounded);
}

// Three sequences update a pool in place, beside a padding row. Each leaves up to two checkpoints.
ServingCase pooled(Operator op, gdn_dtype dtype, const Shape& lengths, int interval) {
  ServingCase c(op, ForwardCase(dtype, packed(lengths)));
  c.use_pool(9, {2, 0, -1, 1});
  c.slots.checkpoints = numbers({3, 4, 5, 6, -1, -1, 7, 8}, 2);
  c.slots.interval = interval;
  c.state_v_first = true;
  return c;
}

ConvCase convolution(gdn_dtype dtype) {
  return ConvCase(dtype, {1, 300, 520, 4, 3, {0, 200, 200, 201, 300}});
}

DecodeCase deferred_step(gdn_dtype dtype) {
  DecodeCase step(dtype, {3, 1});
  step.use_log({.lengths = {0, 7, 15}});
  return step;
}

// Two trees of drafts, with a log and their accepted paths.
DecodeCase drafts(gdn_dtype dtype, bool already_verified = false) {
  DecodeCase tree(dtype, packed({4, 4}));
  tree.use_drafts(4);
  tree.use_log({.rows = 20, .window = 16, .lengths = {5, 14}, .starts = {18, 0}});
  tree.parents = numbers({-1, 0, 0, 2, -1, 0, 0, 1}, 4);
  tree.path = numbers({0, 2, 3, 0, 2, -1}, 3);
  if (already_verified) tree.run_step_in_oracle();
  return tree;
}

// Prints a row for each operation and a column for each dtype. Rows that the back end declines
// altogether are left out, and the reasons follow the table.
class Table {
 public:
  // make_call(dtype) returns the call to judge.
  void add(const char* operation, const auto& make_call) {
    add_row(operation, [&](gdn_dtype dtype) { return judge(make_call(dtype)); });
  }

  bool finish() const {
    for (const std::string& note : notes_) std::printf("  %s\n", note.c_str());
    std::printf("  %d right, %d wrong, %d failed, %d declined\n", count(Result::kRight),
                count(Result::kWrong), count(Result::kFailed), count(Result::kDeclined));
    return count(Result::kWrong) + count(Result::kFailed) == 0;
  }

  static constexpr gdn_dtype kDtypes[] = {GDN_FLOAT32, GDN_BFLOAT16, GDN_FLOAT16};

 private:
  int count(Result result) const { return static_cast<int>(std::ranges::count(results_, result)); }

  void add_row(const char* operation, const std::function<Outcome(gdn_dtype)>& run) {
    std::string row;
    bool runs = false;
    for (const gdn_dtype dtype : kDtypes) {
      Outcome outcome{};
      try {
        outcome = run(dtype);
      } catch (const std::exception& error) {
        outcome = {Result::kFailed, error.what()};
      }
      results_.push_back(outcome.result);
      runs |= outcome.result != Result::kDeclined;
      row += cell(outcome);
      note(outcome, text(operation, ", ", name_of(dtype)));
    }
    if (runs) std::printf("  %-32s%s\n", operation, row.c_str());
  }

  static std::string cell(const Outcome& outcome) {
    if (outcome.result == Result::kDeclined) return "  declined";
    if (outcome.result == Result::kFailed) return "    FAILED";
    if (outcome.result == Result::kWrong) return "     WRONG";
    char error[16];
    std::snprintf(error, sizeof error, "%10.1e", outcome.error);
    return error;
  }

  // Each reason is given once, with the first call that met it. After a fault in a kernel, every
  // later call on that GPU fails with the same message.
  void note(const Outcome& outcome, const std::string& call) {
    const auto repeats = [&](const std::string& note) { return note.ends_with(outcome.reason); };
    if (outcome.result == Result::kRight || std::ranges::any_of(notes_, repeats)) return;
    notes_.push_back(text(call, ": ", outcome.reason));
  }

  std::vector<Result> results_;
  std::vector<std::string> notes_;
};

bool check_backend(Target target) {
  std::printf("\n%s back end on %s\n  %-32s", gdn_backend_name(target.backend),
              device_name(target.device).c_str(), "error against float64");
  for (const gdn_dtype dtype : Table::kDtypes) std::printf("%10s", name_of(dtype));
  std::printf("\n");

  Table table;
  table.add("chunk_gated_delta_rule", [&](gdn_dtype d) { return ForwardCall(prompts(d), target); });
  table.add("chunk_gated_delta_rule, pooled", [&](gdn_dtype d) {
    return ServingCall(pooled(Operator::kChunked, d, {600, 1, 5, 130}, 128), target);
  });
  table.add("chunk_gated_delta_rule_backward",
            [&](gdn_dtype d) { return BackwardCall(BackwardCase(prompts(d)), target); });
  table.add("fused_recurrent_gated_delta_rule", [&](gdn_dtype d) {
    return ServingCall(pooled(Operator::kRecurrent, d, {1, 4, 1, 3}, 1), target);
  });
  table.add("channel gates, chunked",
            [&](gdn_dtype d) { return ForwardCall(channels(d), target); });
  table.add("channel gates, backward",
            [&](gdn_dtype d) { return BackwardCall(BackwardCase(channels(d)), target); });
  table.add("channel gates, recurrent", [&](gdn_dtype d) {
    return ServingCall(ServingCase(Operator::kRecurrent, channels(d)), target);
  });
  table.add("causal_conv1d",
            [&](gdn_dtype d) { return ConvCall(Pass::kForward, convolution(d), target); });
  table.add("causal_conv1d_backward",
            [&](gdn_dtype d) { return ConvCall(Pass::kBackward, convolution(d), target); });
  table.add("gated_rms_norm",
            [&](gdn_dtype d) { return NormCall(Pass::kForward, NormCase(d), target); });
  table.add("gated_rms_norm_backward",
            [&](gdn_dtype d) { return NormCall(Pass::kBackward, NormCase(d), target); });
  table.add("decode_step", [&](gdn_dtype d) {
    return DecodeCall(Decoding::kStep, DecodeCase(d, {3, 1}), target);
  });
  table.add("decode_step, deferred",
            [&](gdn_dtype d) { return DecodeCall(Decoding::kStep, deferred_step(d), target); });
  table.add("decode_step, drafts",
            [&](gdn_dtype d) { return DecodeCall(Decoding::kStep, drafts(d), target); });
  table.add("fold_log",
            [&](gdn_dtype d) { return DecodeCall(Decoding::kFold, drafts(d), target); });
  table.add("accept_drafts",
            [&](gdn_dtype d) { return DecodeCall(Decoding::kAccept, drafts(d, true), target); });
  for (const Stage stage : kStages) {
    table.add(name_of(stage), [&](gdn_dtype d) {
      return StageCall(stage, StageCase(d, {2, 200, 2, 64, 128}), target);
    });
  }
  return table.finish();
}

}  // namespace

bool check() {
  bool right = true;
  for (const int device : usable_devices()) {
    for (const gdn_backend backend : all_backends()) {
      if (is_for_device(backend, device)) right &= check_backend({backend, device});
    }
  }
  return right;
}

}  // namespace gdn::tool
