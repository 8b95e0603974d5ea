"""The convolution as engines call it: either pool layout, rolling windows, trees, and in place."""

import itertools
import random

import pytest
import torch

from gated_delta import causal_conv1d, reference
from oracle import assert_close, assert_same_bits, tolerance
from pools import integers

D = 520


def randn(device, dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def make_pool(device, dtype, layout, slots, L):
    pages = randn(device, dtype, slots, D * L + 16)[:, 16:]
    return pages.unflatten(1, (L, D)).mT if layout == "planar" else pages.unflatten(1, (D, L))


def along_path(x, weight, bias, history, parents, token):
    """A token's output, and the state after it."""
    path = [token]
    while parents[path[0]] >= 0:
        path.insert(0, parents[path[0]])
    tensors = (each.cpu() for each in (x[None, path], weight, bias))
    y, state = reference.causal_conv1d(
        *tensors, activation="silu", initial_state=history[None].cpu()
    )
    return y[0, -1], state[0]


def random_parents(tree, tokens):
    draw = random.Random(tokens)
    return [draw.randrange(-1, t) if tree else t - 1 for t in range(tokens)]


FORMS = [(torch.bfloat16, 4), (torch.float16, 4), (torch.float32, 4), (torch.bfloat16, 2)]


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("layout", ["planar", "interleaved"])
@pytest.mark.parametrize(("dtype", "W"), [*FORMS, (torch.float32, 8)])
def test_rolling_window(device, dtype, W, layout, tree):
    lengths, accepted = [16, 1, 0, 3, 18], [5, 18, 2, 1, 1]
    slots, write_slots = [3, 1, 2, -1, 4], [3, 5, 2, -1, 4]
    offsets = [0, *itertools.accumulate(lengths)]
    x = randn(device, dtype, offsets[-1] + 2, D + 8)[:, :D]
    weight, bias = randn(device, dtype, D, W), randn(device, dtype, D)
    pool = make_pool(device, dtype, layout, 6, W - 2 + 18)
    inputs, expected, parents = x.clone(), pool.clone(), random_parents(tree, 18)
    y = x[None]
    causal_conv1d(
        *(y, weight, bias),
        read_slots=integers(slots, device),
        write_slots=integers(write_slots, device),
        activation="silu",
        initial_state=pool,
        cu_seqlens=integers(offsets, device),
        num_accepted_tokens=integers(accepted, device),
        parents=integers([parents] * 5, device) if tree else None,
        rolling_window=True,
        out=y,
    )
    for n in (0, 1, 4):
        tokens, window = inputs[offsets[n] : offsets[n + 1]], expected[slots[n]]
        history = window[:, accepted[n] - 1 :][:, : W - 1]
        rows = [along_path(tokens, weight, bias, history, parents, t)[0] for t in range(lengths[n])]
        assert_close(x[offsets[n] : offsets[n + 1]], torch.stack(rows), tolerance(dtype), over=1)
        expected[write_slots[n], :, : W - 2 + lengths[n]] = torch.cat([history[:, 1:], tokens.T], 1)
    assert_same_bits(pool, expected)
    assert not x[offsets[3] : offsets[4]].any()
    assert not x[offsets[-1] :].any()


@pytest.mark.parametrize("T", [1, 2, 70])
@pytest.mark.parametrize("layout", ["planar", "interleaved"])
def test_a_rolling_window_without_drafts_is_its_first_columns(device, layout, T):
    x, weight = randn(device, torch.bfloat16, 2, T, D), randn(device, torch.bfloat16, D, 4)
    pool = make_pool(device, torch.bfloat16, layout, 2, 12)
    before = pool.clone()
    y, _ = causal_conv1d(x, weight, initial_state=pool, final_state=pool, rolling_window=True)
    expected, state = reference.causal_conv1d(
        x.cpu(), weight.cpu(), initial_state=before[..., :3].cpu()
    )
    assert_close(y, expected, tolerance(x.dtype), over=2)
    assert_same_bits(pool, torch.cat([state.to(pool), before[..., 3:]], 2))


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("layout", ["planar", "interleaved"])
@pytest.mark.parametrize("spare", [0, 1])
@pytest.mark.parametrize(("dtype", "W"), FORMS)
def test_a_state_for_each_draft(device, dtype, W, spare, layout, tree):
    """SGLang's verification, whose states go to a buffer of their own."""
    T, L = 7, W - 1 + spare
    x, weight, bias = (randn(device, dtype, *shape) for shape in ((2, T, D), (D, W), (D,)))
    pool, drafts = (
        make_pool(device, dtype, layout, 3, L),
        make_pool(device, dtype, layout, 2 * T, L),
    )
    before, parents = pool.clone(), random_parents(tree, T)
    y, last = causal_conv1d(
        *(x, weight, bias),
        activation="silu",
        initial_state=pool,
        output_final_state=True,
        read_slots=integers([2, 0], device),
        checkpoint_slots=integers(range(2 * T), device).view(2, T),
        checkpoint_state=drafts,
        parents=integers([parents] * 2, device) if tree else None,
    )
    assert_same_bits(pool, before)
    assert_same_bits(last, drafts[T - 1 :: T])
    for n, t in itertools.product(range(2), range(T)):
        row, state = along_path(x[n], weight, bias, pool[2 - 2 * n], parents, t)
        assert_close(y[n, t], row, tolerance(dtype), over=0)
        assert_same_bits(drafts[n * T + t], state.to(drafts))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_long_sequence_in_place(device, dtype):
    x, weight = randn(device, dtype, 2, 150, D), randn(device, dtype, D, 4)
    expected = causal_conv1d(x, weight, activation="silu", output_final_state=True)
    actual = causal_conv1d(x, weight, activation="silu", output_final_state=True, out=x)
    assert_same_bits(actual, expected)


@pytest.mark.parametrize(("name", "accepted", "length"), [
    ("num_accepted_tokens", 0, 2), ("num_accepted_tokens", 5, 2), ("cu_seqlens", 1, 5)
])  # fmt: skip
def test_drafts_that_do_not_fit_the_window(device, name, accepted, length):
    x, weight = randn(device, torch.bfloat16, 1, 2 + length, D), randn(device, torch.bfloat16, D, 4)
    pool = make_pool(device, torch.bfloat16, "planar", 3, 6)
    before = pool.clone()
    call = {"initial_state": pool[:2], "final_state": pool[:2], "rolling_window": True}
    call["cu_seqlens"] = integers([0, 2, 2 + length], device)
    call["num_accepted_tokens"] = integers([1, accepted], device)
    if device == "cpu":
        with pytest.raises(ValueError, match=f"^{name}"):
            causal_conv1d(x, weight, **call)
        assert_same_bits(pool, before)
    else:
        y, _ = causal_conv1d(x, weight, **call)
        assert y[0, :2].isfinite().all()
        assert y[0, 2:].isnan().all()
        assert_same_bits(pool[2], before[2])


@pytest.mark.parametrize("T", [1, 6])
@pytest.mark.parametrize("L", [3, 4])
@pytest.mark.parametrize("layout", ["planar", "interleaved"])
def test_decoding_in_place_gives_the_bits_of_a_prefill(device, layout, L, T):
    """The third sequence is padding, and the last one moves to another slot at each step."""
    x, weight, bias = (randn(device, torch.bfloat16, *s) for s in ((4, 24, D), (D, 4), (D,)))
    pool = make_pool(device, torch.bfloat16, layout, 5, L)
    taps = {"weight": weight, "bias": bias, "activation": "silu"}
    y, states = causal_conv1d(x, **taps, initial_state=pool[[2, 1, 0, 3]], output_final_state=True)
    y[2], states[2] = 0, pool[0]
    slots = torch.tensor([[2, 1, 0, 3], [2, 1, 0, 4]], device=device)
    for step, tokens in enumerate(x.split(T, 1)):
        places = {"read_slots": slots[step % 2], "write_slots": slots[1 - step % 2]}
        row, _ = causal_conv1d(tokens.clone(), **taps | places, initial_state=pool, padding_slot=0)
        assert_same_bits(row, y[:, step * T :][:, :T])
    assert_same_bits(pool[[2, 1, 0, 3]], states)
