// Wrong calls get an error that names the argument, and write nothing.
#include <cmath>
#include <functional>
#include <set>
#include <utility>

#include "conformance.hpp"
#include "harness/layer_case.hpp"

namespace gdn::support {
namespace {

class Validation : public Conformance {
 protected:
  // Every optional tensor is given.
  static ForwardCase full_case() {
    ForwardCase c(GDN_BFLOAT16, packed({5, 3}, {1, 0, 2, 4, 16, 8}));
    c.a_log = c.dt_bias = Array({4});
    return c;
  }

  static ServingCase full_serving_case(Operator op) {
    ServingCase c(op, full_case());
    c.use_pool(6, {0, 1});
    c.slots.has_initial_state = numbers({1, 0});
    c.slots.checkpoints = numbers({2, 3, 4, 5}, 2);
    c.slots.interval = 64;
    if (op == Operator::kChunked) return c;
    c.slots.read = numbers({0, 0, 1, 1}, 2);
    c.slots.accepted = numbers({1, 2});
    c.parents = numbers({-1, 0, -1, -1}, 2);
    c.gk = Array({1, 8, 4, 16});
    c.gv = Array(c.v.shape);
    return c;
  }

  // `message` is how the error starts.
  void expect_refused(const Call& call, const std::string& message) {
    const gdn_status status = call.try_run();
    const std::string error = status == GDN_OK ? "no error" : gdn_last_error();
    if (status != GDN_INVALID_ARGUMENT || !error.starts_with(message)) {
      expect({0, text("status ", status, ", ", error)}, "wanted " + message);
    }
    for (const auto& [name, tensor] : call.tensors) {
      if (!tensor.is_unchanged()) expect({0, name + " was written"}, message);
    }
  }

  void expect_refused(const std::function<void(ForwardCall&)>& spoil, const std::string& message) {
    ForwardCall call(full_case(), target());
    call.provide_workspace();
    spoil(call);
    expect_refused(call, message);
  }

  void expect_refused(Operator op, const std::function<void(ServingCall&)>& spoil,
                      const std::string& message) {
    ServingCall call(full_serving_case(op), target());
    call.provide_workspace();
    spoil(call);
    expect_refused(call, message);
  }

  void expect_backward_refused(const std::function<void(BackwardCall&)>& spoil,
                               const std::string& message) {
    BackwardCall call(BackwardCase(full_case()), target());
    call.provide_workspace();
    spoil(call);
    expect_refused(call, message);
  }

  // Spoils each tensor of a call in turn, in each way that needs no knowledge of the operation.
  // Outputs are moved onto the input `victim`. A free axis may have any length.
  using Axes = std::set<std::pair<std::string, int>>;
  void spoil_each_tensor(Call& call, const Axes& free_axes = {}, const char* victim = "g") {
    call.provide_workspace();
    for (auto& entry : call.tensors) {
      const std::string& name = entry.first;
      gdn_tensor& view = entry.second.view;
      const auto with = [&](auto& field, auto value, const std::string& message) {
        const auto good = std::exchange(field, value);
        expect_refused(call, message);
        field = good;
      };
      with(view.rank, view.rank - 1, name + ": got rank");
      with(view.rank, 1000, name + ": got rank");
      with(view.dtype, 0, name + ": got dtype 0 (unknown)");
      with(view.dtype, view.dtype >= GDN_INT32 ? GDN_FLOAT32 : GDN_INT32, name + ": got dtype");
      if (view.dtype != GDN_UINT8) {
        with(view.dtype, GDN_UINT8, name + ": got dtype uint8");
        with(view.data, static_cast<char*>(view.data) + 1, name + ": got data at");
      }
      with(view.data, nullptr, name + ": got null data");
      with(view.device, -2, name + ": got device -2");
      with(view.strides[view.rank - 1], INT64_MIN, name + ": got strides");
      // Sizes and the device are read from one tensor, so the error may name another.
      with(view.device, view.device + 1, "");
      for (int axis = 0; axis < view.rank; ++axis) {
        if (!free_axes.contains({name, axis})) with(view.shape[axis], view.shape[axis] + 1, "");
        with(view.shape[axis], -1, name + ": got ");
      }
      if (!entry.second.is_output) continue;
      const bool is_pool = free_axes.contains({name, 0});
      if (!is_pool) with(view.dtype, GDN_FLOAT16, name + ": got dtype float16, expected ");
      with(view.strides[std::min(1, view.rank - 1)], 0, name + ": got strides");
      with(view.data, call[victim].view.data, name + ": got memory that overlaps");
    }
    EXPECT_EQ(call.try_run(), GDN_OK) << gdn_last_error();
  }
};
GDN_TEST_ON(Validation, GDN_BACKEND_CPU, GDN_BACKEND_PORTABLE);

TEST_P(Validation, EachTensorOfTheWholeOperator) {
  ForwardCall call(full_case(), target());
  spoil_each_tensor(call);
}

TEST_P(Validation, EachTensorOfEachStage) {
  const StageCase c(GDN_BFLOAT16, {2, 70, 2, 8, 4});
  for (const Stage stage : kStages) {
    StageCall call(stage, c, target());
    spoil_each_tensor(call,
                      stage == Stage::kWyMatrix ? Axes{{"k", 3}} : Axes{});  // only k has a K there
  }
}

TEST_P(Validation, EachTensorOfTheBackwardPass) {
  BackwardCall call(BackwardCase(full_case()), target());
  spoil_each_tensor(call, {}, "d_o");
}

TEST_P(Validation, EachTensorOfACallWithPools) {
  for (const Operator op : {Operator::kChunked, Operator::kRecurrent}) {
    ServingCase c = full_serving_case(op);
    c.in_place = false;
    c.final_rows = 6;
    ServingCall call(c, target());
    spoil_each_tensor(call, {{"initial_state", 0},
                             {"final_state", 0},
                             {"read_slots", 1},
                             {"checkpoint_slots", 1},
                             {"parents", 1}});
  }
}

TEST_P(Validation, EachTensorOfTheConvolutionAndTheNorm) {
  for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
    ConvCase c(GDN_BFLOAT16, {1, 8, 6, 4, 3, {0, 5, 8}});
    c.final_shape = {};
    ConvCall conv(pass, c, target());
    spoil_each_tensor(conv, {{"weight", 1}, {"initial_state", 2}}, "weight");
    NormCall norm(pass, NormCase(GDN_BFLOAT16), target());
    spoil_each_tensor(norm, {}, "weight");
  }
}

TEST_P(Validation, OptionsOfTheConvolutionAndTheNorm) {
  ConvCall conv(Pass::kForward, ConvCase(GDN_BFLOAT16), target());
  NormCall norm(Pass::kBackward, NormCase(GDN_BFLOAT16), target());
  const auto with = [&](const Call& call, auto& field, auto value, const std::string& message) {
    const auto good = std::exchange(field, value);
    expect_refused(call, message);
    field = good;
  };
  with(conv, conv["weight"].view.shape[1], 9, "weight: got W = 9, expected 1 to 8");
  with(conv, conv["initial_state"].view.shape[2], 2, "initial_state: got L = 2, expected 3 to 8");
  with(conv, conv["final_state"].view.shape[2], 4, "final_state: got shape");
  with(conv, conv.args.final_state, conv.args.x, "final_state: got shape");
  with(conv, conv.args.activation, GDN_ACTIVATION_SIGMOID, "activation: got 2");
  with(norm, norm.args.activation, GDN_ACTIVATION_NONE, "activation: got 0");
  with(norm, norm.args.z, nullptr, "activation: got 1, expected none without z");
  with(norm, norm.args.weight, nullptr, "d_weight: got a tensor");
  const float negative = -1;
  with(norm, norm.args.epsilon, &negative, "epsilon: got -1");
}

TEST_P(Validation, BackwardPassNeedsItsForwardCallAndTheInputOfEachGradient) {
  expect_backward_refused([](BackwardCall& c) { c.args.forward = nullptr; }, "forward: got null");
  expect_backward_refused([](BackwardCall& c) { c.forward.args.struct_size = 0; },
                          "forward: got struct_size = 0");
  expect_backward_refused([](BackwardCall& c) { c.forward["k"].view.shape[3] = 15; },
                          "k: got shape");
  expect_backward_refused([](BackwardCall& c) { c.args.d_q = nullptr; }, "d_q: got null");
  expect_backward_refused([](BackwardCall& c) { c.args.d_beta = nullptr; }, "d_beta: got null");
  expect_backward_refused([](BackwardCall& c) { c.args.d_v = c.forward.args.v; },
                          "d_v: got memory that overlaps v");
  expect_backward_refused(
      [](BackwardCall& c) { c.forward.args.initial_state = nullptr; },
      "d_initial_state: got a tensor, expected null, since the forward call has no initial_state");
  expect_backward_refused([](BackwardCall& c) { c.forward.args.dt_bias = nullptr; },
                          "d_dt_bias: got a tensor");
  expect_backward_refused(
      [](BackwardCall& c) { c.forward.args.A_log = c.forward.args.dt_bias = nullptr; },
      "d_A_log: got a tensor");
  expect_backward_refused(
      [](BackwardCall& c) {
        c.forward.args.g = c.forward.args.A_log = c.forward.args.dt_bias = nullptr;
      },
      "d_g: got a tensor");
  const ServingCall pooled(full_serving_case(Operator::kChunked), target());
  expect_backward_refused([&](BackwardCall& c) { c.args.forward = &pooled.chunked; },
                          "slots: got slots");
}

TEST_P(Validation, SlotsNeedTheirPoolsAndEachOther) {
  for (const Operator op : {Operator::kChunked, Operator::kRecurrent}) {
    const auto no_initial_state = [](ServingCall& c) {
      c.chunked.initial_state = c.recurrent.initial_state = nullptr;
    };
    expect_refused(op, no_initial_state,
                   "initial_state: got null, expected a tensor [S, HV, K, V]");
    expect_refused(
        op, [](ServingCall& c) { c.chunked.final_state = c.recurrent.final_state = nullptr; },
        "final_state: got null, expected a tensor [S, HV, K, V]");
    expect_refused(
        op, [](ServingCall& c) { c.slots.struct_size = 3; }, "slots: got struct_size = 3");
    expect_refused(
        op, [](ServingCall& c) { c.slots.checkpoint_slots = nullptr; },
        "checkpoint_slots: got null");
    for (const int64_t interval : {int64_t{0}, int64_t{-64}, (int64_t{1} << 32) + 64}) {
      expect_refused(
          op, [=](ServingCall& c) { c.slots.checkpoint_interval = interval; },
          text("checkpoint_interval: got ", interval));
    }
    expect_refused(
        op,
        [](ServingCall& c) {
          c.slots.write_slots = c.slots.checkpoint_slots = nullptr;
          c.slots.checkpoint_interval = 0;
        },
        "write_slots: got null");
    expect_refused(
        op, [](ServingCall& c) { c["final_state"].view.shape[0] = int64_t{1} << 31; },
        "initial_state: got S = 2147483648");
  }
}

TEST_P(Validation, OptionsOfOneOperatorOnly) {
  expect_refused(
      Operator::kChunked, [](ServingCall& c) { c.slots.checkpoint_interval = 100; },
      "checkpoint_interval: got 100, expected a multiple of 64");
  expect_refused(
      Operator::kChunked, [](ServingCall& c) { c.slots.num_accepted_tokens = c.slots.read_slots; },
      "num_accepted_tokens: got a tensor");
  expect_refused(
      Operator::kChunked, [](ServingCall& c) { c.chunked.saved = c.slots.has_initial_state; },
      "saved: got a tensor");
  expect_refused(
      Operator::kRecurrent, [](ServingCall& c) { c.slots.num_accepted_tokens = nullptr; },
      "read_slots: got rank 2, expected 1");
  expect_refused(
      Operator::kRecurrent,
      [](ServingCall& c) {
        c.slots.read_slots = nullptr;
        c["final_state"].view.shape[0] = 2;
      },
      "read_slots: got null");
  expect_refused(
      Operator::kRecurrent,
      [](ServingCall& c) {
        c.recurrent.beta = nullptr;
        c.recurrent.use_beta_sigmoid = 1;
      },
      "beta: got null");
}

TEST_P(Validation, InPlaceNeedsTheVerySameView) {
  gdn_tensor other{};
  const auto with_other_view = [&](auto change) {
    return [&, change](ServingCall& c) {
      other = c["final_state"].view;
      change();
      c.recurrent.initial_state = &other;
    };
  };
  const std::string message = "final_state: got memory that overlaps initial_state";
  expect_refused(Operator::kRecurrent, with_other_view([&] { --other.shape[0]; }), message);
  expect_refused(Operator::kRecurrent, with_other_view([&] { other.dtype = GDN_BFLOAT16; }),
                 message);
  expect_refused(Operator::kRecurrent, with_other_view([&] { other.strides[0] = 0; }), message);
}

TEST_P(Validation, MessagesSayWhatCameAndWhatWasExpected) {
  expect_refused([](ForwardCall& c) { c["k"].view.shape[3] = 15; },
                 "k: got shape [1, 8, 2, 15], expected [B, T, H, K] = [1, 8, 2, 16]");
  expect_refused([](ForwardCall& c) { c.args.state_v_first = 1; },
                 "initial_state: got shape [2, 4, 16, 8], expected [N, HV, V, K] = [2, 4, 8, 16]");
  expect_refused([](ForwardCall& c) { c["o"].view.dtype = GDN_FLOAT32; },
                 "o: got dtype float32, expected bfloat16, the dtype of q");
  expect_refused([](ForwardCall& c) { c["v"].view.device = 5; },
                 "v: got device cuda:5, expected c");
  expect_refused([](ForwardCall& c) { c["v"].view.shape[2] = 3; },
                 "v: got HV = 3, expected a multiple of H = 2");
}

TEST_P(Validation, MissingTensorsAndOptionsThatNeedEachOther) {
  expect_refused([](ForwardCall& c) { c.args.q = nullptr; }, "q: got null");
  expect_refused([](ForwardCall& c) { c.args.k = nullptr; }, "k: got null");
  expect_refused([](ForwardCall& c) { c.args.v = nullptr; }, "v: got null");
  expect_refused([](ForwardCall& c) { c.args.beta = nullptr; }, "beta: got null");
  expect_refused([](ForwardCall& c) { c.args.o = nullptr; }, "o: got null");
  expect_refused([](ForwardCall& c) { c.args.g = nullptr; }, "g: got null");
  expect_refused([](ForwardCall& c) { c.args.A_log = nullptr; }, "A_log: got null");
  expect_refused([](ForwardCall& c) { c.args.allow_neg_eigval = 1; }, "allow_neg_eigval: ");
  expect_refused([](ForwardCall& c) { c["q"].view.shape[0] = 2; }, "cu_seqlens: got B = 2");
}

TEST_P(Validation, ChannelGates) {
  static constexpr float kBound = -5;
  expect_refused([](ForwardCall& c) { c.args.lower_bound = &kBound; }, "lower_bound: got one");
  const ForwardCase bounded = with_channel_gates(full_case(), GateKind::kBounded);
  const auto expect_of = [&](const std::function<void(ForwardCall&)>& spoil, const char* message) {
    ForwardCall call(bounded, target());
    spoil(call);
    expect_refused(call, message);
  };
  expect_of([](ForwardCall& c) { c["g"].view.shape[3] = 8; }, "g: got shape");
  expect_of([](ForwardCall& c) { c["dt_bias"].view.rank = 1; }, "dt_bias: got rank 1");
  expect_of([](ForwardCall& c) { c.args.A_log = c.args.dt_bias = nullptr; }, "A_log: got null");
  for (const float bound : {0.5F, NAN, -INFINITY}) {
    expect_of([&](ForwardCall& c) { c.args.lower_bound = &bound; }, "lower_bound: got");
  }

  BackwardCall backward(BackwardCase(bounded), target());
  backward["d_g"].view.rank = 3;
  expect_refused(backward, "d_g: got rank 3");
  ServingCase twice(Operator::kRecurrent, bounded);
  twice.gk = twice.g;
  expect_refused(ServingCall(twice, target()), "gk: got a tensor");
}

TEST_P(Validation, SizesPastTheLimits) {
  const auto with_size = [](const char* name, int axis, int64_t size) {
    return [=](ForwardCall& c) { c[name].view.shape[axis] = size; };
  };
  expect_refused(with_size("q", 3, 257), "q: got K = 257, expected 1 to 256");
  expect_refused(with_size("q", 3, 0), "q: got K = 0, expected 1 to 256");
  expect_refused(with_size("v", 3, 513), "v: got V = 513, expected 1 to 512");
  expect_refused(with_size("q", 2, 0), "q: got H = 0");
  expect_refused(with_size("v", 2, 4098), "v: got HV = 4098");
  expect_refused(with_size("q", 1, (1LL << 32) + 8), "q: got T = 4294967304");
  expect_refused(with_size("q", 0, 1 << 28), "q: got B * T = 2147483648");
  expect_refused(with_size("v", 1, 1 << 30), "v: got B * ceil(T / 64) * heads = ");
  expect_refused(with_size("cu_seqlens", 0, 0), "cu_seqlens: got N + 1 = 0");
  expect_refused(with_size("cu_seqlens", 0, 1 << 24), "cu_seqlens: got N * HV = ");
}

TEST_P(Validation, OutputsThatOverlap) {
  expect_refused(
      [](ForwardCall& c) {
        c["final_state"].view.data = static_cast<char*>(c.args.initial_state->data) + 4;
      },
      "final_state: got memory that overlaps initial_state");
  expect_refused([](ForwardCall& c) { c["o"].view.data = static_cast<char*>(c.args.v->data) - 6; },
                 "o: got memory that overlaps v");
  expect_refused([](ForwardCall& c) { c["final_state"].view.data = c.args.o->data; },
                 "final_state: got memory that overlaps o");
  expect_refused([](ForwardCall& c) { c["o"].view.strides[2] = 7; }, "o: got strides");
}

TEST_P(Validation, InterleavedInputAndOutputAreLegal) {
  ForwardCase c = full_case();
  c.formats.v.layout = c.formats.o = Layout::kEveryOther;
  ForwardCall call(c, target());
  void* own = std::exchange(call["o"].view.data, static_cast<char*>(call.args.v->data) + 2);
  call.run();
  copy(target().device, own, call.args.o->data, c.v.size() * 4 - 2);
  expect(compare_tokens("o", call["o"].read(), reference::forward(call.inputs).o, sequences_of(c),
                        c.tolerance()),
         c.summary());
}

TEST_P(Validation, Context) {
  expect_refused([](ForwardCall& c) { c.context.backend = 9; }, "context.backend: got 9");
  expect_refused([](ForwardCall& c) { c.context.threads = -1; }, "context.threads: got -1");
  expect_refused([](ForwardCall& c) { c.context.threads = 1 << 20; }, "context.threads: got");
  expect_refused([](ForwardCall& c) { c.context.struct_size = 0; }, "context: got struct_size = 0");
}

class Workspace : public Validation {};
GDN_TEST_ON_EVERY_BACKEND(Workspace);

TEST_P(Workspace, ShortIsRefusedAndNullIsExceptOnAGpu) {
  ForwardCall call(ForwardCase(GDN_BFLOAT16, {1, 2048, 1, 2}), target());
  call.provide_workspace();
  --call.context.workspace_bytes;
  expect_refused(call, "context.workspace_bytes: got ");
  ++call.context.workspace_bytes;
  call.context.workspace = nullptr;
  if (target().device == GDN_DEVICE_CPU) return expect_refused(call, "context.workspace: got null");
  ASSERT_EQ(call.try_run(), GDN_OK);
  expect(call.verify(), "no workspace");
}

class Saved : public Validation {};
GDN_TEST_ON(Saved, GDN_BACKEND_PORTABLE);

TEST_P(Saved, MustBeEnoughContiguousAlignedBytesOfItsOwn) {
  BackwardCall backward(BackwardCase(ForwardCase(GDN_BFLOAT16, {1, 256, 1, 2})), target());
  backward.use_saved();
  gdn_tensor& saved = backward.forward["saved"].view;
  const auto with = [&](auto& field, auto value, const std::string& message) {
    const auto good = std::exchange(field, value);
    expect_refused(backward.forward, message);
    expect_refused(backward, message);
    field = good;
  };
  with(saved.shape[0], saved.shape[0] - 1, text("saved: got ", saved.shape[0] - 1, " bytes"));
  with(saved.dtype, GDN_FLOAT32, "saved: got dtype float32, expected uint8");
  with(saved.strides[0], 2, "saved: got strides");
  with(saved.data, static_cast<char*>(saved.data) + 8, "saved: got data at");
  with(saved.data, nullptr, "saved: got null data");
  with(saved.device, GDN_DEVICE_CPU, "saved: got device cpu");
  saved.data = backward.forward.args.v->data;
  expect_refused(backward.forward, "saved: got memory that overlaps");
}

class HostOffsets : public Validation {};
GDN_TEST_ON(HostOffsets, GDN_BACKEND_CPU);

TEST_P(HostOffsets, MustRiseWithinTheTokens) {
  const auto with_offsets = [](const std::vector<double>& offsets) {
    return [=](ForwardCall& c) {
      c.inputs.cu_seqlens.values = offsets;
      c["cu_seqlens"].write(c.inputs.cu_seqlens);
    };
  };
  expect_refused(with_offsets({-1, 5, 8}), "cu_seqlens: got -1 at index 0, expected 0 to 8");
  expect_refused(with_offsets({0, 5, 4}), "cu_seqlens: got 4 at index 2, expected 5 to 8");
  expect_refused(with_offsets({0, 5, 9}), "cu_seqlens: got 9 at index 2");
}

}  // namespace
}  // namespace gdn::support
