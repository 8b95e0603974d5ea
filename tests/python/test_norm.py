"""The gated RMSNorm and its gradients are those of PyTorch's operators in float64."""

import pytest
import torch
import torch.nn.functional as F

from gated_delta import gated_rms_norm
from gradients import assert_gradients_match, gradients, leaves_of
from oracle import assert_close, assert_same_bits, tolerance
from views import VIEWS


def norm_inputs(device, dtype=torch.float32, shape=(2, 5, 3, 40)):
    generator = torch.Generator().manual_seed(0)
    shapes = {"x": shape, "z": shape, "weight": shape[-1:]}
    return {n: torch.randn(s, generator=generator).to(device, dtype) for n, s in shapes.items()}


def norm(**call):
    return (gated_rms_norm(**call),)


def in_float64(x, z, weight, eps=1e-6, activation="silu"):
    y = F.rms_norm(x.double(), x.shape[-1:], None if weight is None else weight.double(), eps)
    gate = torch.sigmoid if activation == "sigmoid" else F.silu
    return (y if z is None else y * gate(z.double()),)


def check(call):
    y, limit = gated_rms_norm(**call), tolerance(call["x"].dtype)
    assert (y.dtype, y.is_contiguous()) == (call["x"].dtype, True)
    assert_close(y, in_float64(**call)[0], limit, over=-1)
    assert_gradients_match(call, norm, in_float64, limit, (0,))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(128,), (70, 192), (2, 5, 13), (2, 5, 3, 512)], ids=str)
def test_ranks_with_a_float32_weight(device, dtype, shape):
    x = norm_inputs(device, dtype, shape)
    check(x | {"weight": x["weight"].float()})


@pytest.mark.parametrize(
    "options", [{"z": None}, {"weight": None}, {"eps": 0.5}, {"activation": "sigmoid"}], ids=str
)
def test_option(device, options):
    check(norm_inputs(device) | options)


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    check({name: view(tensor) for name, tensor in norm_inputs(device, shape=(6, 40)).items()})


def test_no_rows(device):
    found = gradients(norm_inputs(device, shape=(0, 8)), norm, (0,))
    assert found["x"].shape == (0, 8)
    assert not found["weight"].any()


def test_one_compiled_step_serves_every_length(device, compile_once):
    compiled = compile_once(norm)
    for rows in (7, 300):
        x = norm_inputs(device, shape=(rows, 3, 40))
        assert_same_bits(gradients(x, compiled, (0,)), gradients(x, norm, (0,)))


def test_opcheck():
    arguments = (*leaves_of(norm_inputs("cpu")).values(), 1e-6, 1, "auto")
    report = torch.library.opcheck(torch.ops.gated_delta._gated_rms_norm, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", torch.zeros(()), ValueError),
        ("x", torch.zeros(1, 2, 5, 3, 40), ValueError),
        ("x", torch.zeros(513), ValueError),
        ("z", torch.zeros(30, 40), ValueError),
        ("weight", torch.zeros(39), ValueError),
        ("weight", torch.zeros(40).double(), TypeError),
        ("eps", None, TypeError),
        ("eps", -1.0, ValueError),
        ("activation", None, ValueError),
    ],
)
def test_bad_value(name, value, error):
    with pytest.raises(error, match=f"^{name}"):
        gated_rms_norm(**norm_inputs("cpu") | {name: value})
