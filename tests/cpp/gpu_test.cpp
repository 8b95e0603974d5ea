// What only a GPU back end faces: graphs, streams, several devices, unchecked offsets, gigabytes.
#include "arrays.hpp"
#include "conformance.hpp"
#include "far_rows.hpp"
#include "scoped_environment.hpp"

namespace gdn::support {
namespace {

class OnGpu : public Conformance {};
GDN_TEST_ON(OnGpu, GDN_BACKEND_PORTABLE, GDN_BACKEND_HOPPER);

void set_offsets(ForwardCall& call, const std::vector<double>& offsets) {
  call.inputs.cu_seqlens.values = offsets;
  call["cu_seqlens"].write(call.inputs.cu_seqlens);
  call["o"].restore();
  call["final_state"].restore();
}

TEST_P(OnGpu, GraphReplaysWithNewOffsets) {
  for (const int64_t times : {1, 8}) {
    ForwardCall call(ForwardCase(GDN_BFLOAT16, packed({100 * times, 412 * times, 0})), target());
    call.provide_workspace();
    const Stream::Work replay = call.stream.capture([&] { call.run(); });
    replay();
    expect(call.verify(), "as captured " + call.inputs.summary());

    const std::vector<double> offsets = {0, 1, 65, 400.0 * times};
    set_offsets(call, offsets);
    replay();
    expect(call.verify(), "new offsets " + call.inputs.summary());
    const ForwardOutputs replayed = call.outputs();
    set_offsets(call, offsets);
    call.run();
    expect(same_bits(replayed, call.outputs()), "against eager " + call.inputs.summary());
  }
}

TEST_P(OnGpu, GarbageOffsetsStayInBounds) {
  const std::vector<double> garbage[] = {{0, 5000, 9000, 20000, 1e9},
                                         {-7, -1e9, 100, -1, 50},
                                         {1500, 1000, 500, 100, 0},
                                         {0, 1500, 0, 1500, 0},
                                         {2147483647, -2147483648.0, 2147483647, 0, 1501}};
  for (const gdn_dtype index_dtype : {GDN_INT32, GDN_INT64}) {
    ForwardCase c(GDN_BFLOAT16, packed({100, 200, 300, 900}, {.key_heads = 1, .value_heads = 2}));
    c.formats.cu_seqlens.dtype = index_dtype;
    ForwardCall call(c, target());
    for (std::vector<double> offsets : garbage) {
      if (index_dtype == GDN_INT64) offsets.back() += 0x1p40;
      set_offsets(call, offsets);
      call.run();
      expect({0, call.stray_write()}, text("offsets ", offsets[0], ", ", offsets[1], ", ..."));
    }
    set_offsets(call, c.cu_seqlens.values);
    call.run();
    expect(call.verify(), "good offsets on the used workspace");
  }
}

TEST_P(OnGpu, AutomaticChoiceTakesTheFastestAndNeedsOnlyShapes) {
  const ScopedEnvironment automatic("GDN_BACKEND", "auto");
  ForwardCall call(ForwardCase(is_hopper() ? GDN_BFLOAT16 : GDN_FLOAT32), {GDN_BACKEND_AUTO, 0});
  const gdn_plan plan = call.plan();
  EXPECT_EQ(plan.backend, GetParam());
  EXPECT_EQ(std::string(plan.reason).find("hopper declines: ") == std::string::npos, is_hopper());
  for (auto& entry : call.tensors) entry.second.view.data = nullptr;
  EXPECT_EQ(call.plan().backend, plan.backend);
  EXPECT_EQ(call.plan().workspace_bytes, plan.workspace_bytes);
}

TEST_P(OnGpu, EnvironmentForcesABackEndWhereItIsACandidate) {
  const ScopedEnvironment forced("GDN_BACKEND", gdn_backend_name(GetParam()));
  const Target automatic{GDN_BACKEND_AUTO, 0};
  EXPECT_EQ(ForwardCall(ForwardCase(GDN_BFLOAT16), automatic).plan().backend, GetParam());
  EXPECT_EQ(ForwardCall(ForwardCase(GDN_FLOAT32), automatic).try_run(),
            is_hopper() ? GDN_UNSUPPORTED : GDN_OK);
  const StageCase stages(GDN_BFLOAT16, {1, 64, 1, 64, 64});
  EXPECT_EQ(StageCall(Stage::kFwdO, stages, automatic).plan().backend, GDN_BACKEND_PORTABLE);
}

TEST_P(OnGpu, RunsOnADeviceThatIsNotCurrent) {
  if (gpu_count() < 2) GTEST_SKIP() << "needs two GPUs";
  ForwardCall call(ForwardCase(GDN_BFLOAT16), {GetParam(), 1});
  call.run();
  expect(call.verify(), "cuda:1");
}

TEST_P(OnGpu, LargeRaggedBatchFinishesBesideABusyStream) {
  const ForwardSizes heads{.key_heads = 16, .value_heads = 48};
  ForwardCall call(
      ForwardCase(GDN_BFLOAT16, packed({1238, 1199, 1240, 1216, 1187, 1203, 519}, heads)),
      target());
  ForwardCase long_sequence(GDN_BFLOAT16, {1, 8192, 1, 2});
  long_sequence.g = {};
  ForwardCall neighbour(long_sequence, target());
  call.provide_workspace();
  neighbour.provide_workspace();
  for (int repeat = 0; repeat < 100; ++repeat) {
    call.run();
    neighbour.run();
  }
  expect(call.verify(), "ragged batch");
  expect(neighbour.verify(), "second stream");
}

TEST_P(OnGpu, LargeBatchStrides) {
  ForwardCall call(ForwardCase(GDN_BFLOAT16, {.batch = 3, .tokens = 100}), target());
  run_with_far_rows(call);
  expect(call.verify(), "rows 2^30 apart");
}

// 524,544 tokens of 32 heads pass 2^31 elements. They repeat every 256 tokens, within which the
// gates forget everything, so the last period's outputs are those of the second.
TEST_P(OnGpu, LargeTokenOffsets) {
  constexpr int64_t kPeriod = 256, kTokens = 524544;
  ForwardCase c(GDN_BFLOAT16, {1, 2 * kPeriod, 32, 32});
  multiply(c.g, 4);
  for (Array* array : {&c.q, &c.k, &c.v, &c.g, &c.beta}) {
    std::copy_n(array->values.begin(), array->size() / 2, &(*array)(0, kPeriod));
  }
  ForwardCall call(c, target());
  const int device = target().device;
  const int64_t o_period_bytes = kPeriod * call["o"].view.strides[1] * bytes_of(GDN_BFLOAT16);
  auto* const short_o = static_cast<std::byte*>(call["o"].view.data);

  std::vector<Memory> memory;
  for (const char* name : {"q", "k", "v", "g", "beta", "o"}) {
    gdn_tensor& view = call[name].view;
    const int64_t row_bytes = view.strides[1] * bytes_of(view.dtype);
    std::byte* rows = memory.emplace_back(allocate(device, kTokens * row_bytes)).get();
    copy(device, rows, view.data, kPeriod * row_bytes);
    for (int64_t done = kPeriod; done < kTokens; done *= 2) {
      copy(device, rows + done * row_bytes, rows, std::min(done, kTokens - done) * row_bytes);
    }
    view.data = rows;
    view.shape[1] = kTokens;
  }
  call.run();
  const std::byte* long_o = memory.back().get();
  copy(device, short_o, long_o, o_period_bytes);
  copy(device, short_o + o_period_bytes, long_o + (kTokens / kPeriod - 1) * o_period_bytes,
       o_period_bytes);
  expect(call.verify(), "first and last 256 tokens");
}

}  // namespace
}  // namespace gdn::support
