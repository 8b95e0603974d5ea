"""Hopper's four schedules: which one runs, and that a relay keeps the bits."""

import itertools
import random

import pytest
import torch

from gradients import gradients
from oracle import (
    assert_close,
    assert_same_bits,
    captured,
    make_inputs,
    recur,
    run,
    with_raw_gates,
)
from schedules import assert_right_everywhere, run_as

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _needs_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the hopper back end needs compute capability 9.0")


@pytest.mark.parametrize(
    ("method", "sizes"),
    [
        ("a relay", {"T": 2048, "H": 16, "HV": 32}),
        ("a relay", {"T": 1024, "H": 16, "HV": 64}),
        ("cuts", {"T": 16384, "H": 1, "HV": 4}),
        ("whole sequences", {"B": 4, "T": 512, "H": 16, "HV": 32}),
    ],
)
def test_each_method(method, sizes):
    x = make_inputs("cuda", **sizes)
    assert_right_everywhere(run_as(method, **x), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [dict, with_raw_gates])
def test_batch_invariance_across_methods(dtype, options):
    """The same 700 tokens alone, in a relay of several sequences, and in a full batch."""
    lengths = [700, 30, 200, 1, 0, *[300] * 10]
    offsets = list(itertools.accumulate(lengths, initial=0))
    x = options(make_inputs("cuda", dtype, T=offsets[-1], H=8, HV=16, offsets=offsets))

    def first_sequence(count):
        part = {name: x[name][:, : offsets[count]] for name in ("q", "k", "v", "g", "beta")}
        part |= {"initial_state": x["initial_state"][:count], "batch_invariant": True}
        call = x | part | {"cu_seqlens": x["cu_seqlens"][: count + 1]}
        (o, state), found = run(**call), gradients(call, through=(0,))
        return o[:, :700], state[0], *(found[name][:, :700] for name in ("q", "k", "v", "g"))

    for count in (5, len(lengths)):
        assert_same_bits(first_sequence(count), first_sequence(1))


@pytest.mark.parametrize(
    ("method", "offsets"), [("a relay", None), ("may be relayed", [0, 3000, 3700, 3900, 4096])]
)
def test_a_relay_finishes_with_the_same_bits_beside_a_busy_stream(method, offsets):
    x = make_inputs("cuda", T=4096, H=16, HV=32, offsets=offsets)
    alone = run_as(method, **x)
    matrix = torch.randn(4096, 4096, device="cuda")
    streams = [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()
    results = []
    for stream in streams * 10:
        with torch.cuda.stream(stream):
            results.append(run(**x))
            matrix @ matrix
    torch.cuda.synchronize()
    for each in results:
        assert_same_bits(each, alone)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("v_first", [False, True])
def test_a_relay_writes_the_checkpoints_of_whole_sequences(dtype, state_dtype, v_first):
    lengths = [1100, *[70] * 20]
    offsets = list(itertools.accumulate(lengths, initial=0))
    x = make_inputs("cuda", dtype, T=offsets[-1], H=8, HV=16, V=96, offsets=offsets)
    states = torch.cat([x["initial_state"], x["initial_state"][:4]]).to(state_dtype)
    table = torch.full((len(lengths), 5), -1, dtype=torch.int32, device="cuda")
    table[0] = torch.tensor([21, -1, 22, 23, 24])  # 1,100 tokens never reach the last

    def first_sequence(method, count):
        pool = (states.mT if v_first else states).clone(memory_format=torch.contiguous_format)
        slots = torch.arange(count, dtype=torch.int32, device="cuda")
        call = x | {"initial_state": pool, "cu_seqlens": x["cu_seqlens"][: count + 1]}
        call |= {"checkpoint_slots": table[:count], "checkpoint_interval": 256}
        call |= {"read_slots": slots, "write_slots": slots, "state_v_first": v_first}
        o, _ = run_as(method, **call, batch_invariant=True)
        return o[:, :1100], pool[0], pool[21:]

    assert_same_bits(first_sequence("a relay", 1), first_sequence("whole", len(lengths)))


def mixed_inputs(lengths, dtype=torch.bfloat16):
    offsets = list(itertools.accumulate(lengths, initial=0))
    return make_inputs("cuda", dtype, T=offsets[-1], H=8, HV=16, offsets=offsets)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [dict, with_raw_gates])
def test_a_mixed_batch_relays_its_prompts_and_decodes_its_other_rows(dtype, options):
    lengths = [1500, 500] + [1, 8, 0, 3] * 20
    x = options(mixed_inputs(lengths, dtype))
    o, state = run_as("token by token", **x)
    uncut_o, uncut_state = run(**x, batch_invariant=True)
    assert_same_bits((o[:, :2000], state[:2]), (uncut_o[:, :2000], uncut_state[:2]))
    # A chunk's 16-bit operands would leave errors a hundred times larger.
    assert_close(state[2:], recur(**x)[1][2:], 2e-6, over=(2, 3))
    assert_close(o, uncut_o, 0.03, over=(2, 3))


@pytest.mark.parametrize("prompt", [70, 2500])
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
def test_a_mixed_batch_in_a_pool(prompt, state_dtype):
    """With rows that are skipped, start from zero or name an impossible slot, and with padding."""
    x = mixed_inputs([1, 8, 9, 0, 2] * 12 + [prompt, 5])
    x["cu_seqlens"][-1] -= 3
    slots = torch.arange(62, dtype=torch.int32, device="cuda").roll(7)
    slots[[0, 2]], slots[5] = -1, 99
    x |= {"read_slots": slots, "write_slots": slots, "state_v_first": True}
    x["has_initial_state"] = slots % 3 != 0
    ours, theirs = (
        x | {"initial_state": x["initial_state"].to(state_dtype, copy=True)} for _ in "ab"
    )
    o, pool = run_as("token by token", **ours)
    expected_o, expected_pool = run(**theirs, backend="portable")
    assert torch.equal(o.isnan(), expected_o.isnan())
    assert_close(o.nan_to_num(), expected_o.nan_to_num(), 0.03, over=(2, 3))
    assert_close(pool, expected_pool, 0.012, over=(2, 3))


def test_one_graph_follows_the_lengths_from_schedule_to_schedule():
    batches = [[1] * 23 + [4073], [170] * 24, [1] * 24, [0] * 24, [3000, *[40] * 23], [2, 9] * 12]
    x = mixed_inputs(batches[0])
    run(**x)
    graph, results = captured(lambda: run(**x))
    for lengths in batches * 2:
        x["cu_seqlens"][1:] = torch.tensor(lengths).cumsum(0)
        graph.replay()
        o, state = run(**x, backend="portable")
        assert_close(results[0], o, 0.03, over=(2, 3))
        assert_close(results[1], state, 0.012, over=(2, 3))


@pytest.mark.parametrize(
    "lengths",
    [[900, 410, 150, 70, 51, 30, 13, 6, 5, 2, 1, 1], [1] * 20 + [700] + [3, 0] * 8, [64] * 600],
)
@pytest.mark.parametrize("heads", [2, 12, 32])
def test_schedules_chosen_on_the_device(lengths, heads):
    offsets = list(itertools.accumulate(lengths, initial=0))
    x = make_inputs("cuda", T=offsets[-1], H=heads // 2, HV=heads, K=64, V=96, offsets=offsets)
    (o, state), (portable_o, portable_state) = run(**x), run(**x, backend="portable")
    assert_close(o, portable_o, 0.03, over=(2, 3))
    assert_close(state, portable_state, 0.012, over=(2, 3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("heads", [4, 12, 32])
@pytest.mark.parametrize("seed", range(4))
def test_each_sequence_of_an_uneven_batch_has_the_bits_that_it_has_alone(dtype, heads, seed):
    draw = random.Random(seed)
    lengths = [3000, *(draw.randrange(2 ** draw.randrange(12)) for _ in range(12 + 15 * seed))]
    draw.shuffle(lengths)
    offsets = list(itertools.accumulate(lengths, initial=7))
    x = make_inputs("cuda", dtype, T=offsets[-1] + 9, H=heads // 2, HV=heads, offsets=offsets)
    x["batch_invariant"] = True
    out = torch.full_like(x["v"], 7)
    o, state = run_as("may be relayed", **x, out=out)
    assert not o[:, :7].any()
    assert not o[:, offsets[-1] :].any()
    found = gradients(x, through=(0,))
    for n, (start, end) in enumerate(itertools.pairwise(offsets)):
        alone = x | {"cu_seqlens": x["cu_seqlens"][n : n + 2]}
        alone["initial_state"] = x["initial_state"][n : n + 1]
        its_o, its_state = run(**alone)
        assert_same_bits((o[:, start:end], state[n]), (its_o[:, start:end], its_state[0]))
        if end - start > 500:
            its = gradients(alone, through=(0,))
            for name in ("q", "k", "v", "g"):
                assert_same_bits(found[name][:, start:end], its[name][:, start:end])


def test_long_keys_that_the_plan_did_not_sample_are_repaired():
    x = make_inputs("cuda", torch.bfloat16, T=8192, H=1, HV=4)
    x["g"].fill_(-0.121)  # which two such keys in a chunk just undo
    x["k"][..., 0] = 0
    for token in (40, 56):
        x["k"][:, token::64] = 0
        x["k"][:, token::64, :, 0] = 7
        x["beta"][:, token::64] = 1
    for cut, uncut in zip(run_as("cuts", **x), run(**x, batch_invariant=True), strict=True):
        assert_same_bits(cut, uncut)
