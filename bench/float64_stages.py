"""The chunked algorithm in float64: what the benchmarks measure errors against.

Tensors are [B, T, H, ...] with T a multiple of 64, and g is already summed within its chunk.
"""

import torch
from torch import Tensor

CHUNK = 64


def _split(*tensors: Tensor) -> list[Tensor]:
    """Each [B, T, H, D] or [B, T, H] as float64 [B, C, H, 64, D or 1]."""
    columns = (x if x.ndim == 4 else x[..., None] for x in tensors)
    return [x.double().unflatten(1, (-1, CHUNK)).transpose(2, 3) for x in columns]


def _join(x: Tensor) -> Tensor:
    return x.transpose(2, 3).flatten(1, 2)


def _causal_decay(g: Tensor) -> Tensor:
    """exp(g_i - g_j) where j <= i, and zero elsewhere."""
    return (g - g.mT).exp().tril()


def chunk_cumsum(g: Tensor) -> Tensor:
    return _join(_split(g)[0].cumsum(3))[..., 0]


def chunk_wy_matrix(k: Tensor, beta: Tensor, g: Tensor) -> Tensor:
    k, beta, g = _split(k, beta, g)
    matrix = beta * (k @ k.mT) * _causal_decay(g)
    identity = torch.eye(CHUNK, dtype=k.dtype, device=k.device)
    return _join(torch.linalg.solve_triangular(matrix, identity, upper=False, unitriangular=True))


def recompute_w_u(k: Tensor, v: Tensor, beta: Tensor, A: Tensor, g: Tensor) -> list[Tensor]:
    k, v, beta, A, g = _split(k, v, beta, A, g)
    return [_join(A @ (beta * g.exp() * k)), _join(A @ (beta * v))]


def chunk_fwd_h(
    k: Tensor, w: Tensor, u: Tensor, g: Tensor, initial_state: Tensor | float = 0.0
) -> list[Tensor]:
    k, w, u, g = _split(k, w, u, g)
    g_last = g[..., -1:, :]
    decay, decayed_k = g_last.exp(), k * (g_last - g).exp()
    B, C, H, _, K = k.shape
    h, v_new = k.new_empty(B, C + 1, H, K, u.shape[-1]), torch.empty_like(u)
    h[:, 0] = initial_state
    for c in range(C):
        v_new[:, c] = u[:, c] - w[:, c] @ h[:, c]
        h[:, c + 1] = decay[:, c] * h[:, c] + decayed_k[:, c].mT @ v_new[:, c]
    return [h[:, :C], _join(v_new)]


def chunk_fwd_o(q: Tensor, k: Tensor, v_new: Tensor, h: Tensor, g: Tensor) -> list[Tensor]:
    q, k, v_new, g = _split(q, k, v_new, g)
    o = g.exp() * (q @ h.double()) + ((q @ k.mT) * _causal_decay(g)) @ v_new
    return [_join(o * q.shape[-1] ** -0.5)]


def whole_operator(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor
) -> Tensor:
    """o, for grouped heads and per-token gates."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    g = chunk_cumsum(g)
    w, u = recompute_w_u(k, v, beta, chunk_wy_matrix(k, beta, g), g)
    h, v_new = chunk_fwd_h(k, w, u, g, initial_state)
    return chunk_fwd_o(q, k, v_new, h, g)[0]
