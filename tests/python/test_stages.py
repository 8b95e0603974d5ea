"""The five stages: their argument orders, results and dtypes."""

import pytest
import torch
import torch.nn.functional as F

from gated_delta import chunk_cumsum, chunk_fwd_h, chunk_fwd_o, chunk_wy_matrix, recompute_w_u
from oracle import (
    assert_close,
    assert_same_bits,
    chain,
    make_inputs,
    stage_inputs,
    token_loop,
    tolerance,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [None, 2.0])
def test_chained_stages_are_the_operator(device, dtype, scale):
    x = stage_inputs(device, dtype)
    results = chain(**x, scale=scale)
    assert_close(results["o"], token_loop(**x, scale=scale)[0], tolerance(dtype), over=(1, 3))
    _, state = token_loop(**{name: tensor[:, :128] for name, tensor in x.items()})
    assert_close(results["h"][:, 2], state, tolerance(dtype), over=(2, 3))


@pytest.mark.parametrize(("T", "chunks"), [(0, 0), (1, 1), (64, 1), (65, 2)])
def test_output_shapes_and_dtypes(device, T, chunks):
    x = stage_inputs(device, torch.bfloat16, T)
    x |= {"v": x["v"].half().mT.contiguous().mT, "g": x["g"].bfloat16()}
    results = chain(**x)
    assert {name: (tuple(t.shape), t.dtype) for name, t in results.items()} == {
        "g": ((2, T, 2), torch.float32),
        "A": ((2, T, 2, 64), torch.float32),
        "w": ((2, T, 2, 48), torch.bfloat16),
        "h": ((2, chunks, 2, 48, 80), torch.bfloat16),
        **dict.fromkeys(["u", "v_new", "o"], ((2, T, 2, 80), torch.float16)),
    }
    assert all(tensor.is_contiguous() for tensor in results.values())


def test_cumsum_restarts_in_each_chunk(device):
    expected = (torch.arange(150.0, device=device) % 64 + 1).view(1, -1, 1)
    assert_same_bits(chunk_cumsum(torch.ones(1, 150, 1, device=device)), expected)


def test_recompute_w_u_takes_a_dense_matrix(device):
    x = stage_inputs(device, torch.float32, T=64)
    A = F.normalize(make_inputs(device, torch.float32, B=2, T=64, HV=2, V=64)["v"], dim=-1)
    w, u = recompute_w_u(x["k"], x["v"], x["beta"], A, x["g"])
    A, k, v, beta, g = (t.cpu().double() for t in (A, x["k"], x["v"], x["beta"], x["g"]))
    limit = tolerance(torch.float32)
    assert_close(w, torch.einsum("bihj,bjhd,bjh->bihd", A, k, beta * g.exp()), limit, over=(1, 3))
    assert_close(u, torch.einsum("bihj,bjhd,bjh->bihd", A, v, beta), limit, over=(1, 3))


def test_errors_name_the_argument():
    x = stage_inputs("cpu", torch.float32)
    q, k, v, g, beta = x.values()
    y = chain(**x)
    with pytest.raises(TypeError, match=r"^g\b"):
        chunk_cumsum(g.double())
    with pytest.raises(ValueError, match=r"^k\b"):
        chunk_wy_matrix(k[0], beta, g)
    with pytest.raises(ValueError, match=r"^A\b"):
        recompute_w_u(k, v, beta, y["A"][..., :32], g)
    with pytest.raises(TypeError, match=r"^u\b"):
        chunk_fwd_h(k, y["w"], None, g)
    with pytest.raises(ValueError, match=r"^h\b"):
        chunk_fwd_o(q, k, v, y["h"][:, :2], g)
    with pytest.raises(TypeError, match=r"^scale\b"):
        chunk_fwd_o(q, k, v, y["h"], g, "1")
    with pytest.raises(NotImplementedError, match=r"^g requires a gradient"):
        chunk_cumsum(g.requires_grad_())
