"""Views reach the library as they are."""

import pytest
import torch

from oracle import assert_same_bits, check, make_inputs, run
from views import VIEWS, every_other_element


@pytest.mark.parametrize("view", VIEWS)
def test_float32_views(device, view):
    x = make_inputs(device, torch.float32, K=60, V=100, offsets=[0, 3, 70])
    check(**{name: view(tensor) for name, tensor in x.items()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_slices_of_one_projection(target, dtype):
    x = make_inputs(target.device, dtype, B=2)
    q, k, v = torch.cat([x["q"], x["k"], x["v"]], 2).split([2, 2, 4], 2)
    g, beta = torch.stack([x["g"], x["beta"]], -1).unbind(-1)
    sliced = x | {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    check(**sliced, backend=target.backend)
    assert_same_bits(run(**sliced, backend=target.backend), run(**x, backend=target.backend))


def test_broadcast_inputs(device):
    x = make_inputs(device, B=2)
    check(**x | {name: x[name][:1].expand_as(x[name]) for name in ("k", "g", "initial_state")})


def test_negative_view_is_read_with_its_sign(device):
    x = make_inputs(device, torch.float32)
    v = torch.complex(x["v"], -x["v"]).conj().imag
    assert v.is_neg()
    check(**x | {"v": v})


def test_strided_inputs_are_not_copied():
    x = {name: every_other_element(tensor) for name, tensor in make_inputs("cpu").items()}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(**x)
    assert {event.name for event in profile.events()} == {"aten::empty"}  # the workspace
