"""Shapes, dtypes and views reach the library as they are."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle import assert_same_bits, check, make_inputs, run

FLOATS = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def offset_by_one(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def every_other_element(x):
    return torch.stack([torch.zeros_like(x), x], -1)[..., 1]


def reversed_dims(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


VIEWS = [offset_by_one, every_other_element, reversed_dims]


@given(
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (2, 2), (2, 6)]),
    dims=st.sampled_from([(8, 8), (60, 60), (128, 64), (96, 192)]),
    options=st.fixed_dictionaries({"state_v_first": st.booleans(), "tiled_heads": st.booleans()}),
    data=st.data(),
)
def test_any_mix_of_shapes_dtypes_and_views(device, lengths, heads, dims, options, data):
    offsets = [0, *itertools.accumulate(lengths)]
    (H, HV), (K, V) = heads, dims
    x = make_inputs(device, torch.float32, T=offsets[-1], H=H, HV=HV, K=K, V=V, offsets=offsets)
    if options["state_v_first"]:
        x["initial_state"] = x["initial_state"].mT
    for name, tensor in x.items():
        dtype = data.draw(FLOATS) if tensor.is_floating_point() else tensor.dtype
        x[name] = data.draw(st.sampled_from([torch.clone, *VIEWS]))(tensor.to(dtype))
    check(**x, **options)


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
    assert {event.name for event in profile.events()} == {"aten::new_empty", "aten::empty"}
