"""Bad input raises an error that names the argument."""

import pytest
import torch
from torch.autograd import forward_ad

from gated_delta import chunk_cumsum
from oracle import make_inputs, run

TENSORS = ["q", "k", "v", "g", "beta", "initial_state", "cu_seqlens", "A_log", "dt_bias"]
SPOILERS = {
    "list": (lambda x: x.tolist(), TypeError),
    "numpy": (lambda x: x.numpy(), TypeError),
    "number": (lambda x: 1.0, TypeError),
    "float64": (lambda x: x.double(), TypeError),
    "bool": (lambda x: x.bool(), TypeError),
    "complex": (lambda x: x.to(torch.complex64), TypeError),
    "sparse": (lambda x: x.to_sparse(), TypeError),
    "meta": (lambda x: x.to("meta"), ValueError),
    "lower rank": (lambda x: x[0], ValueError),
    "higher rank": (lambda x: x[None], ValueError),
    "rank 7 or more": (lambda x: x[(None,) * 6], ValueError),
}


def every_input(device="cpu", **sizes):
    x = make_inputs(device, torch.float32, **{"T": 5, "K": 8, "V": 16} | sizes, offsets=[0, 2, 5])
    per_head = torch.zeros(x["v"].shape[2], device=device)
    return x | {"A_log": per_head, "dt_bias": per_head, "use_gate_in_kernel": True}


def naming(argument):
    return rf"\b{argument}\b"


@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize("kind", SPOILERS)
def test_unusable_tensor(name, kind):
    spoil, error = SPOILERS[kind]
    x = every_input()
    with pytest.raises(error, match=f"^{name}:"):
        run(**x | {name: spoil(x[name])})


@pytest.mark.parametrize("name", ["q", "k", "v", "beta"])
def test_missing_tensor(name):
    with pytest.raises(TypeError, match=f"^{name}:"):
        run(**every_input() | {name: None})


@pytest.mark.parametrize("name", ["k", "g", "beta", "initial_state", "A_log", "dt_bias"])
def test_mismatched_shape(device, name):
    x = every_input(device)
    with pytest.raises(ValueError, match=naming(name)):
        run(**x | {name: x[name][..., :-1]})


@pytest.mark.parametrize(
    ("sizes", "name"),
    [({"K": 257}, "q"), ({"V": 513}, "v"), ({"HV": 3}, "v"), ({"B": 2}, "cu_seqlens")],
    ids=str,
)
def test_sizes_past_the_limits(sizes, name):
    with pytest.raises(ValueError, match=naming(name)):
        run(**every_input(**sizes))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("cu_seqlens", torch.tensor([0.0, 2.0, 5.0]), TypeError),
        ("cu_seqlens", torch.zeros(0, dtype=torch.int32), ValueError),
        ("initial_state", torch.zeros(3, 4, 8, 16), ValueError),
        ("initial_state", torch.zeros(2, 4, 16, 8), ValueError),
        ("g", torch.zeros(1, 5, 4, dtype=torch.int32), TypeError),
        ("scale", "0.5", TypeError),
        ("scale", torch.tensor(0.5), TypeError),
        ("backend", "fastest", ValueError),
        ("backend", None, ValueError),
    ],
)
def test_bad_value(name, value, error):
    with pytest.raises(error, match=naming(name)):
        run(**every_input() | {name: value})


@pytest.mark.gpu
@pytest.mark.parametrize("name", TENSORS[1:])
def test_mixed_devices(name):
    x = every_input("cuda")
    with pytest.raises(ValueError, match=f"^{name}: expected cuda:0"):
        run(**x | {name: x[name].cpu()})


def test_stage_refuses_an_input_that_needs_a_gradient():
    with pytest.raises(NotImplementedError, match=r"^g requires a gradient"):
        chunk_cumsum(torch.nn.Parameter(every_input()["g"]))


def test_forward_mode_is_refused_and_not_given_a_zero_tangent():
    x = every_input()
    refusal = pytest.raises(NotImplementedError, match=r"^v has a tangent")
    with forward_ad.dual_level(), refusal:
        run(**x | {"v": forward_ad.make_dual(x["v"], x["v"])})
