"""A cut changes only the rounding, on each back end that cuts."""

import pytest
import torch

from oracle import assert_close, make_inputs, run
from schedules import assert_right_everywhere, expected, run_as


@pytest.fixture
def long_inputs(cuda_target):
    def make(dtype=torch.bfloat16):
        return make_inputs("cuda", dtype, T=16384, H=1, HV=4) | {"backend": cuda_target.backend}

    return make


def loud_history(x):
    x["v"].unflatten(1, (-1, 1024))[:, :, :64] *= 1e8
    return x | {"g": torch.full_like(x["g"], -0.036), "beta": 0.1 * x["beta"]}


def test_a_cut_keeps_history_that_is_small_only_beside_its_past(long_inputs):
    x = loud_history(long_inputs())
    assert_right_everywhere(run_as("cuts", **x), x)


def test_a_repair_starts_from_the_state_that_was_updated_in_place(long_inputs):
    x = loud_history(long_inputs())
    x["g"][:, :, 0] = 0
    x["initial_state"] *= 1e12
    pool = x["initial_state"].clone()
    slots = torch.zeros(1, dtype=torch.int32, device="cuda")
    results = run_as("cuts", **x | {"initial_state": pool}, read_slots=slots, write_slots=slots)
    assert_right_everywhere(results, x)


def test_the_reverse_pass_keeps_such_history_too(long_inputs):
    x = long_inputs() | {"initial_state": None}
    x |= {"g": torch.full_like(x["g"], -0.036), "beta": 0.1 * x["beta"]}
    d_o = loud_history(long_inputs())["v"].flip(1)

    def d_v(**options):
        v = x["v"].clone().requires_grad_()
        return torch.autograd.grad(run(**x | {"v": v}, **options)[0], v, d_o)[0]

    cut, uncut = (each.unflatten(1, (-1, 256)) for each in (d_v(), d_v(batch_invariant=True)))
    assert_close(cut, uncut, 0.012, over=(2, 4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cut_keeps_a_nan(long_inputs, dtype):
    x = long_inputs(dtype)
    x["v"][0, 5, 1, 7] = torch.nan
    o, state = run_as("cuts", **x)
    assert o[0, 64:, 1, 7].isnan().all()
    assert state.isnan().sum() == state[0, 1, :, 7].isnan().sum() == 128


@pytest.mark.parametrize("kept_keys", [0, 5])
def test_a_fold_forgets_what_was_erased(long_inputs, kept_keys):
    x = long_inputs()
    x["k"][..., :kept_keys] = 0
    x["q"][..., :kept_keys] = 0
    x |= {"g": 0 * x["g"], "beta": 0.9 + 0.1 * x["beta"], "initial_state": 1e5 * x["initial_state"]}
    (o, state), (expected_o, expected_state) = run_as("cuts", **x), expected(x)
    # Erasing takes 3,000 tokens. Until then o is what is left of a far larger state, rounding and
    # all, with or without cuts.
    o, expected_o = (each[:, 3072:].unflatten(1, (-1, 256)) for each in (o, expected_o))
    assert_close(o, expected_o, 0.012, over=2)
    assert_close(state, expected_state, 0.012, over=2)


def test_value_columns_stay_apart_at_a_cut(long_inputs):
    x = long_inputs()
    x["v"][..., 3] *= 1e9
    x["g"] *= 0.01
    assert_right_everywhere(run_as("cuts", **x), x)
