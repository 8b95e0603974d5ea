"""The causal convolution and its gradients are those of PyTorch's conv1d in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from gated_delta import causal_conv1d
from gradients import assert_gradients_match, gradients, leaves_of
from oracle import assert_close, assert_same_bits, captured, tolerance
from pools import changed_slots, integers
from views import VIEWS


def conv_inputs(device, dtype=torch.float32, *, B=1, T=40, D=24, W=4, L=3, offsets=None):
    generator = torch.Generator().manual_seed(T)
    N = len(offsets) - 1 if offsets else B
    shapes = {"x": (B, T, D), "weight": (D, W), "bias": (D,), "initial_state": (N, D, L)}
    x = {name: torch.randn(s, generator=generator).to(device, dtype) for name, s in shapes.items()}
    return x | {"activation": "silu", "cu_seqlens": offsets and integers(offsets, device)}


def conv(**call):
    return causal_conv1d(**call, output_final_state=True)


def by_sequence(x, weight, bias, initial_state, activation, cu_seqlens):
    (B, T, D), W = x.shape, weight.shape[1]
    offsets = range(0, B * T + 1, T) if cu_seqlens is None else cu_seqlens.tolist()
    tokens, y, states = x.flatten(0, 1).double(), x.new_zeros(B * T, D).double(), []
    for n, (start, end) in enumerate(itertools.pairwise(offsets)):
        past = tokens.new_zeros(D, W) if initial_state is None else initial_state[n].double()
        whole = torch.cat([past, tokens[start:end].T], 1)
        states.append(whole[:, end - start :])
        if end > start:
            sums = F.conv1d(whole, weight.double()[:, None], groups=D).T[start - end :]
            sums = sums if bias is None else sums + bias
            y[start:end] = F.silu(sums) if activation else sums
    return y.view(B, T, D), torch.stack(states)


def check(call, through=(0, 1)):
    limit = tolerance(call["x"].dtype)
    for actual, expected in zip(conv(**call), by_sequence(**call), strict=True):
        assert (actual.dtype, actual.is_contiguous()) == (call["x"].dtype, True)
        assert_close(actual, expected, limit, over=(1, 2))
    assert_gradients_match(call, conv, by_sequence, limit, through)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_packed_sequences_with_short_and_empty_ones(device, dtype):
    check(conv_inputs(device, dtype, T=90, offsets=[0, 0, 1, 3, 70, 80]))


@pytest.mark.parametrize(("W", "L"), [(1, 1), (2, 5), (4, 4), (8, 7)])
def test_widths(device, W, L):
    check(conv_inputs(device, B=2, D=13, W=W, L=L))


@pytest.mark.parametrize("absent", ["bias", "initial_state", "activation"])
@pytest.mark.parametrize("through", [(0,), (1,)], ids=["y", "state"])
def test_optional_arguments(device, absent, through):
    check(conv_inputs(device, B=2, T=2) | {absent: None}, through)


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    x = conv_inputs(device, offsets=[0, 7, 40])
    check({name: view(t) if torch.is_tensor(t) else t for name, t in x.items()})


def pooled_step(device):
    x = conv_inputs(device, torch.bfloat16, B=3, T=1)
    slots = integers([4, -1, 1], device)
    pool = conv_inputs(device, B=6)["initial_state"]
    return x, x | {"initial_state": pool, "read_slots": slots, "write_slots": slots}


def test_step_on_a_pool(device):
    x, pooled = pooled_step(device)
    pool = pooled["initial_state"]
    before, version = pool.clone(), pool._version
    y, _ = causal_conv1d(**pooled, has_initial_state=integers([1, 1, 0], device).bool())
    start = torch.stack([before[4], before[0], 0 * before[1]])
    expected_y, expected_states = by_sequence(**x | {"initial_state": start})
    assert_close(y[::2], expected_y[::2], tolerance(y.dtype), over=(1, 2))
    assert_same_bits(pool[[4, 1]], expected_states[::2].float())
    assert not y[1].any()
    assert changed_slots(pool, before) == [1, 4]
    assert pool._version > version


def test_drafts_keep_a_state_for_each_token(device):
    x = conv_inputs(device, T=2) | {"initial_state": conv_inputs(device, B=2)["initial_state"]}
    pool, slots = x["initial_state"], integers([[0, 1]], device)
    whole = torch.cat([pool[1], x["x"][0].T], 1)
    conv(**x, read_slots=slots, checkpoint_slots=slots, num_accepted_tokens=integers([2], device))
    assert_same_bits(pool, torch.stack([whole[:, 1:4], whole[:, 2:5]]))


def test_one_compiled_step_serves_every_length(device, compile_once):
    compiled = compile_once(conv)
    for offsets in ([0, 1, 2, 3, 4, 40], [0, 1, 2, 3, 4, 5, 6, 77]):
        x = conv_inputs(device, T=offsets[-1], offsets=offsets)
        assert_same_bits(gradients(x, compiled), gradients(x, conv))


def test_compiled_step_on_a_pool(device, compile_once):
    assert_same_bits(compile_once(conv)(**pooled_step(device)[1]), conv(**pooled_step(device)[1]))


def test_opcheck():
    x = leaves_of(conv_inputs("cpu"))
    op = torch.ops.gated_delta._causal_conv1d
    assert set(torch.library.opcheck(op, (*x.values(), None, 1, True, "auto")).values()) == {
        "SUCCESS"
    }


@pytest.mark.gpu
def test_graph_of_a_step_replays_with_new_offsets():
    x = conv_inputs("cuda", offsets=[0, 10, 40])
    gradients(x, conv)
    graph, found = captured(lambda: gradients(x, conv))
    x["cu_seqlens"].copy_(torch.tensor([0, 1, 33]))
    graph.replay()
    assert_same_bits(found, gradients(x, conv))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", torch.zeros(40, 24), ValueError),
        ("weight", torch.zeros(24, 1, 4), ValueError),
        ("weight", torch.zeros(24, 9), ValueError),
        ("weight", None, TypeError),
        ("bias", torch.zeros(23), ValueError),
        ("initial_state", torch.zeros(1, 24, 2), ValueError),
        ("activation", "sigmoid", ValueError),
        ("activation", True, ValueError),
        ("out", torch.zeros(1, 24, 40), ValueError),
    ],
)
def test_bad_value(name, value, error):
    with pytest.raises(error, match=f"^{name}:"):
        conv(**conv_inputs("cpu") | {name: value})
