"""The portable back end's schedules: which one runs, and that each is right."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gated_delta import chunk_gated_delta_rule, chunk_kda, plan
from gradients import gradients
from oracle import (
    assert_close,
    assert_same_bits,
    captured,
    run,
    run_kda,
    tolerance,
    with_channel_gates,
    with_raw_gates,
)
from schedules import assert_right_everywhere, portable_inputs, run_as

pytestmark = pytest.mark.gpu

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def packed(lengths, **sizes):
    offsets = list(itertools.accumulate(lengths, initial=0))
    return portable_inputs(T=offsets[-1], offsets=offsets, **sizes)


def uncut(x):
    return x | {"batch_invariant": True}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("K", "V"), [(128, 128), (64, 64), (96, 200), (256, 80), (36, 20)])
def test_cuts_are_right_and_need_no_repair(dtype, K, V):
    x = portable_inputs(dtype, T=16384, H=1, HV=4, K=K, V=V)
    o, state = run_as("cuts", **x)
    assert_right_everywhere((o, state), x, tolerance(dtype))
    # A repair would give the uncut bits, and so hide a wrong summary or fold.
    assert (o != run_as("whole", **uncut(x))[0]).any(3).any(1)[0, :2].all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [dict, with_raw_gates])
@pytest.mark.parametrize("lengths", [[9001], [6000, 0, 130, 1, 3300]])
def test_gradients_across_cuts(dtype, options, lengths):
    x = options(packed(lengths, dtype=dtype, H=2, HV=4, K=96, V=144))
    run_as("cuts", **x)
    found, expected = gradients(x), gradients(uncut(x))
    assert not torch.equal(found["v"], expected["v"])
    for name in ("q", "k", "v", "beta", "g", "initial_state"):
        over = {"initial_state": (2, 3), "beta": 1, "g": 1}.get(name, (1, 3))
        assert_close(found[name], expected[name], 2.5 * tolerance(dtype), over=over)


def test_keys_that_undo_the_decay_are_repaired():
    """One key, so long that each token multiplies the state along it by -exp(-g)."""
    x = portable_inputs(T=8192, H=1, HV=2)
    x["k"] = torch.zeros_like(x["k"]).index_fill(3, torch.tensor(5, device="cuda"), 1.5)
    x["beta"] = torch.ones_like(x["beta"])
    x["g"] = torch.full_like(x["g"], 1.25).log().neg()
    assert_same_bits(run_as("cuts", **x), run(**uncut(x)))


@pytest.mark.parametrize("options", [dict, with_raw_gates])
def test_both_widths_give_the_same_bits(options):
    x = uncut(options(portable_inputs(B=256, T=200, H=1, HV=2, K=96, V=104)))
    first = {name: x[name][:1] for name in ("q", "k", "v", "g", "beta", "initial_state")}

    def first_sequence(width, call):
        results = (
            *run_as(f"{width} value columns", **call),
            *map(gradients(call, through=(0,)).get, first),
        )
        return [each[0] for each in results]

    assert_same_bits(first_sequence(128, x), first_sequence(64, x | first))


@pytest.mark.parametrize(("sequences", "V"), [(8, 128), (2, 192)])
def test_joined_strips_give_the_same_bits(sequences, V):
    x = uncut(with_channel_gates(with_raw_gates(packed([256] * sequences, H=32, HV=32, V=V))))
    assert "joined in pairs" in plan(chunk_kda, **x, output_final_state=True).reason
    first = {name: x[name][:, :256] for name in ("q", "k", "v", "g", "beta")}
    alone = x | first | {"initial_state": x["initial_state"][:1], "cu_seqlens": None}

    def first_sequence(call):
        o, state = run_kda(**call)
        found = gradients(call, run_kda)
        return [state[0], o[0, :256], *(found[name][0, :256] for name in first)]

    assert_same_bits(first_sequence(x), first_sequence(alone))


def test_short_prompts_take_one_launch_and_no_workspace():
    for lengths in ([256], [500], [100, 300, 7]):
        answer = plan(chunk_gated_delta_rule, **packed(lengths, H=16, HV=32))
        assert ("whole sequences" in answer.reason, answer.workspace_bytes) == (True, 0)


def test_the_workspace_does_not_grow_with_the_length():
    def workspace(T):
        x = portable_inputs(T=1, H=1, HV=2)
        x |= {
            name: x[name].expand(1, T, *x[name].shape[2:]) for name in ("q", "k", "v", "g", "beta")
        }
        return plan(chunk_gated_delta_rule, **x, output_final_state=True).workspace_bytes

    assert 0 < workspace(1 << 16) == workspace(1 << 24)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
def test_cuts_in_a_pool_with_checkpoints(dtype, state_dtype):
    """In place, with rows that are skipped, start from zero or name an impossible slot."""
    x = packed([6144, 3, 4000, 0, 3000, 2500], dtype=dtype, H=1, HV=4)
    slots = torch.tensor([5, 0, -1, 2, 1, 99], dtype=torch.int32, device="cuda")
    table = torch.full((6, 24), -1, dtype=torch.int32, device="cuda")
    table[0], table[4, ::2] = torch.arange(6, 30), torch.arange(30, 42)
    x |= {"read_slots": slots, "write_slots": slots, "has_initial_state": slots != 1}
    x |= {"checkpoint_slots": table, "checkpoint_interval": 256, "state_v_first": True}
    x["cu_seqlens"][-1] -= 3
    states = x["initial_state"].repeat(7, 1, 1, 1).to(state_dtype)
    o, pool = run_as("cuts", **x | {"initial_state": states.clone()})
    expected_o, expected_pool = run(**uncut(x) | {"initial_state": states})
    assert torch.equal(o.isnan(), expected_o.isnan())
    assert not torch.equal(pool, expected_pool)
    assert_close(o.nan_to_num(), expected_o.nan_to_num(), 0.03, over=(2, 3))
    assert_close(pool, expected_pool, 0.012, over=(2, 3))


def test_one_graph_follows_the_lengths_between_cuts_and_whole_sequences():
    batches = [[1] * 99 + [16000], [160] * 100, [0] * 100, [9000, 5000, *[20] * 98], [2, 0] * 50]
    x = packed(batches[0], H=2, HV=4)
    run_as("cuts", **x)
    graph, results = captured(lambda: run(**x))
    for lengths in batches * 2:
        x["cu_seqlens"][1:] = torch.tensor(lengths).cumsum(0)
        graph.replay()
        assert_same_bits(results, run(**x))
        o, state = run(**uncut(x))
        assert torch.equal(results[0], o) == (max(lengths) <= 160)
        assert_close(results[0], o, 0.03, over=(2, 3))
        assert_close(results[1], state, 0.012, over=(2, 3))


def test_cuts_suit_the_multiprocessors_of_a_green_context():
    script = Path(__file__).with_name("green_contexts.py")
    subprocess.run([sys.executable, script], check=True, timeout=120)
