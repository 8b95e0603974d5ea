// What only the CPU back end faces: instruction sets, threads and the floating-point mode.
#include <cfenv>
#include <limits>

#include "arrays.hpp"
#include "conformance.hpp"
#include "random_case.hpp"
#include "scoped_environment.hpp"

namespace gdn::support {
namespace {

// Runs once for each instruction set that this machine has.
class InstructionSet : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    const ForwardCall probe(ForwardCase(GDN_FLOAT32, {1, 1, 1, 1, 1, 1}), {});
    gdn_plan plan{};
    plan.struct_size = sizeof plan;
    if (probe.try_plan(plan) == GDN_OK) return;
    ASSERT_STRNE(GetParam(), "baseline") << gdn_last_error();
    GTEST_SKIP() << gdn_last_error();
  }

 private:
  ScopedEnvironment choice_{"GDN_CPU_ISA", GetParam()};
};
INSTANTIATE_TEST_SUITE_P(, InstructionSet, testing::Values("baseline", "avx2", "avx512"),
                         [](const auto& test) { return std::string("cpu_") + test.param; });

TEST_P(InstructionSet, WholeOperatorMatchesTheOracle) {
  for (int seed = 100; seed < 160; ++seed) {
    ForwardCall call(random_case(seed, kFloatTypes), {});
    call.run();
    ASSERT_EQ(call.verify().failure, "") << call.inputs.summary();
  }
}

TEST_P(InstructionSet, StagesMatchTheOracle) {
  for (const gdn_dtype dtype : kFloatTypes) {
    const StageCase c(dtype, {2, 150, 2, 40, 72});
    for (const Stage stage : kStages) {
      StageCall call(stage, c, {});
      call.run();
      ASSERT_EQ(call.verify().failure, "") << name_of(stage) << ' ' << c.summary();
    }
  }
}

TEST_P(InstructionSet, BitsDoNotDependOnTheThreadCount) {
  ForwardCall whole(ForwardCase(GDN_FLOAT32, {1, 150, 1, 2, 72, 200}), {});
  StageCall states(Stage::kFwdH, StageCase(GDN_FLOAT32, {1, 150, 2, 72, 200}), {});
  for (Call* call : std::initializer_list<Call*>{&whole, &states}) {
    std::map<std::string, Array> on_one_thread;
    for (const int threads : {1, 2, 3, 7, 16}) {
      call->context.threads = threads;
      call->provide_workspace();
      call->run();
      EXPECT_EQ(call->stray_write(), "");
      for (auto& [name, tensor] : call->tensors) {
        on_one_thread.try_emplace(name, tensor.read());
        EXPECT_EQ(same_bits(name.c_str(), tensor.read(), on_one_thread[name]).failure, "")
            << threads;
        tensor.restore();
      }
    }
  }
}

TEST(Cpu, UnknownInstructionSetIsAnError) {
  const ScopedEnvironment choice("GDN_CPU_ISA", "mmx");
  const ForwardCall call(ForwardCase(GDN_FLOAT32), {});
  EXPECT_EQ(call.try_run(), GDN_INVALID_ARGUMENT);
  EXPECT_TRUE(std::string(gdn_last_error()).starts_with("GDN_CPU_ISA: got \"mmx\""));
}

TEST(Cpu, WorkspaceDoesNotGrowWithTokens) {
  const auto bytes = [](int tokens) {
    return ForwardCall(ForwardCase(GDN_FLOAT32, {1, tokens, 1, 2, 16, 16}), {})
        .plan()
        .workspace_bytes;
  };
  EXPECT_EQ(bytes(1), bytes(10000));
}

// exp(-95) is a float32 denormal, and arithmetic on those is slow.
TEST(Cpu, DecayedStateIsFlushedToZero) {
  ForwardCase c(GDN_FLOAT32, {.tokens = 95});
  fill(c.beta, 0);
  fill(c.g, -1);
  fill(c.initial_state, 1);
  ForwardCall call(c, {});
  call.run();
  EXPECT_EQ(same_bits("S", call["final_state"].read(), Array(c.initial_state.shape)).failure, "");
}

// Out of line and volatile, so that the arithmetic happens here and now.
[[gnu::noinline]] bool rounds_down_and_keeps_denormals() {
  const volatile float smallest = std::numeric_limits<float>::min();
  return 1 - smallest < 1 && smallest / 2 > 0;
}

TEST(Cpu, CallersFloatingPointModeIsIgnoredAndRestored) {
  constexpr int kThreads = 2;
  ForwardCall call(ForwardCase(GDN_FLOAT32), {});
  call.context.threads = kThreads;
  call.run();
  const ForwardOutputs to_nearest = call.outputs();

#pragma omp parallel num_threads(kThreads)
  std::fesetround(FE_DOWNWARD);
  call.run();
  int threads_as_they_were = 0;
#pragma omp parallel num_threads(kThreads) reduction(+ : threads_as_they_were)
  {
    threads_as_they_were += rounds_down_and_keeps_denormals();
    std::fesetround(FE_TONEAREST);
  }
  EXPECT_EQ(threads_as_they_were, kThreads);
  EXPECT_EQ(same_bits(call.outputs(), to_nearest).failure, "");
}

}  // namespace
}  // namespace gdn::support
