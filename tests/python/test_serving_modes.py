"""Writes in place with autograd, the compiler and CUDA graphs, and bad pool options."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from gated_delta import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule, plan
from oracle import assert_same_bits, captured, make_inputs
from pools import changed_slots, integers, make_pool

each_operator = pytest.mark.parametrize(
    "operator",
    [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule],
    ids=["chunk", "recurrent"],
)


def in_place_call(device="cpu", offsets=(0, 2, 5), **sizes):
    x = make_inputs(device, T=offsets[-1], offsets=offsets, **{"K": 16, "V": 24} | sizes)
    slots = integers(range(1, len(offsets)), device)
    return x | {
        "initial_state": make_pool(x, 9, torch.bfloat16),
        "state_v_first": True,
        "read_slots": slots,
        "write_slots": slots,
        "out": torch.zeros_like(x["v"]),
    }


def written(x):
    return x["out"], x["initial_state"]


def after_eager_call(operator, x):
    x = x | {name: x[name].clone() for name in ("out", "initial_state")}
    operator(**x)
    return written(x)


@each_operator
@pytest.mark.parametrize("wrap", [lambda f: f, make_fx], ids=["direct", "dispatched"])
def test_writes_are_seen_by_autograd(operator, wrap):
    x = in_place_call()
    products = [torch.ones((), requires_grad=True) * tensor for tensor in written(x)]
    wrap(lambda: operator(**x))()
    for product in products:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


@each_operator
def test_plan_and_reading_write_nothing(operator):
    x = in_place_call()
    before = [(tensor._version, tensor.clone()) for tensor in written(x)]
    plan(operator, **x)
    operator(**x | {"write_slots": None, "out": None})
    assert_same_bits([(tensor._version, tensor) for tensor in written(x)], before)


@each_operator
def test_inference_mode(device, operator):
    expected = after_eager_call(operator, in_place_call(device))
    with torch.inference_mode():
        x = in_place_call(device)
        operator(**x)
    assert_same_bits(written(x), expected)


@each_operator
@pytest.mark.parametrize("name", ["v", "initial_state", "out"])
def test_writing_refuses_tensors_that_need_gradients(operator, name):
    x = in_place_call()
    expected = after_eager_call(operator, x)
    x[name] = torch.nn.Parameter(x[name])
    with pytest.raises(NotImplementedError, match=f"^{name} requires a gradient"):
        operator(**x)
    with torch.no_grad():
        operator(**x)
    assert_same_bits(written(x), expected)


def test_reading_a_pool_has_no_backward():
    x = in_place_call() | {"write_slots": None, "out": None}
    o, _ = chunk_gated_delta_rule(**x | {"q": x["q"].requires_grad_()})
    with pytest.raises(NotImplementedError, match="no backward pass with slots"):
        o.sum().backward()


@each_operator
def test_one_compiled_graph_serves_every_batch(device, operator, compile_once):
    compiled = compile_once(lambda x: operator(**x))
    for offsets in ([0, 1, 2, 3, 4, 11], [0, 1, 2, 3, 4, 5, 6, 7, 13]):
        x = in_place_call(device, offsets)
        expected = after_eager_call(operator, x)
        compiled(x)
        assert_same_bits(written(x), expected)


def test_compiled_call_writes_through_views(compile_once):
    def verify(x, drafts, rows):
        return fused_recurrent_gated_delta_rule(
            **x | {"write_slots": None},
            final_state=drafts.flatten(0, 1),
            checkpoint_slots=3 * rows[:, None] + torch.arange(3),
        )

    drafts, expected = torch.zeros(2, 5, 3, 4, 24, 16).unbind()
    compile_once(verify)(in_place_call(), drafts, torch.tensor([3, 1]))
    verify(in_place_call(), expected, torch.tensor([3, 1]))
    assert changed_slots(drafts, 0 * drafts) == [1, 3]
    assert_same_bits(drafts, expected)


def test_inductor_does_not_copy_the_pool():
    def decode(x):
        return fused_recurrent_gated_delta_rule(**x | {"out": None})[0]

    torch.compiler.reset()
    x = in_place_call()
    expected = after_eager_call(fused_recurrent_gated_delta_rule, x)
    o, (code,) = run_and_get_code(torch.compile(decode, fullgraph=True), x)
    assert_same_bits((o, x["initial_state"]), expected)
    assert code.count("= empty_strided_cpu(") == 1


@each_operator
def test_opcheck(operator):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append((op, args))
            return op(*args, **kwargs or {})

    x = in_place_call()
    with Recorder():
        operator(**x)
    ((op, arguments),) = calls
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def check_replays(operator, backend):
    x = in_place_call("cuda", [0, 70, 80, 200], K=128, V=128) | {"backend": backend}
    x["has_initial_state"] = torch.ones(3, dtype=torch.bool, device="cuda")
    operator(**x)
    graph, _ = captured(lambda: operator(**x))
    for offsets, slots in [([0, 1, 1, 150], [8, -1, 0]), ([0, 65, 66, 66], [-1, 4, -1])]:
        x["cu_seqlens"].copy_(torch.tensor(offsets))
        x["read_slots"].copy_(torch.tensor(slots))
        x["has_initial_state"][0] ^= True
        expected = after_eager_call(operator, x)
        graph.replay()
        assert_same_bits(written(x), expected)


def test_prefill_graph_replays_with_new_slots_and_lengths(cuda_target):
    check_replays(chunk_gated_delta_rule, cuda_target.backend)


@pytest.mark.gpu
def test_decode_graph_replays_with_new_slots_and_lengths():
    check_replays(fused_recurrent_gated_delta_rule, "auto")


@each_operator
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"read_slots": [1, 2]}, TypeError),
        ({"read_slots": torch.ones(2)}, TypeError),
        ({"read_slots": torch.ones(2, 2, dtype=torch.int32)}, ValueError),
        ({"write_slots": torch.ones(3, dtype=torch.int32)}, ValueError),
        ({"write_slots": torch.ones(2, dtype=torch.bool)}, TypeError),
        ({"write_slots": torch.arange(2), "initial_state": None}, ValueError),
        ({"has_initial_state": torch.ones(2)}, TypeError),
        ({"checkpoint_slots": torch.arange(2)}, ValueError),
        ({"checkpoint_interval": 0, "checkpoint_slots": torch.arange(2)[:, None]}, ValueError),
        ({"checkpoint_interval": 64.0, "checkpoint_slots": torch.arange(2)[:, None]}, TypeError),
        ({"padding_slot": torch.tensor(0)}, TypeError),
        ({"padding_slot": 2**64}, ValueError),
        ({"out": torch.zeros(1, 5, 4, 24)}, ValueError),
        ({"out": torch.zeros(1, 4, 4, 24, dtype=torch.bfloat16)}, ValueError),
        ({"out": torch._neg_view(torch.zeros(1, 5, 4, 24, dtype=torch.bfloat16))}, ValueError),
        ({"final_state": torch.zeros(9, 4, 16, 24)}, ValueError),
        ({"final_state": torch.zeros(1, 4, 24, 16).expand(9, -1, -1, -1)}, ValueError),
        ({"ssm_state_indices": torch.arange(2)}, TypeError),
        ({"initial_state_indices": torch.arange(2)}, TypeError),
        ({"intermediate_states_buffer": torch.zeros(1)}, TypeError),
        ({"retrieve_parent_token": torch.zeros(1)}, TypeError),
        ({"inplace_final_state": True}, TypeError),
        ({"disable_state_update": False}, TypeError),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_bad_option_is_named_and_writes_nothing(operator, options, error):
    x = in_place_call()
    before = x["initial_state"].clone()
    with pytest.raises(error, match=f"^{next(iter(options))}:"):
        operator(**x | options)
    assert changed_slots(x["initial_state"], before) == []
    assert not x["out"].any()


@pytest.mark.parametrize("name", ["num_accepted_tokens", "parents"])
def test_prefill_refuses_the_options_of_drafts(name):
    with pytest.raises(TypeError, match=f"^{name}:"):
        chunk_gated_delta_rule(**in_place_call() | {name: torch.ones(2, dtype=torch.int32)})


def test_out_may_not_be_an_input():
    x = in_place_call()
    with pytest.raises(ValueError, match=r"^out: .* overlaps v"):
        fused_recurrent_gated_delta_rule(**x | {"out": x["v"]})
