"""Test inputs, ways to call the package, and the float64 token loop that judges the results."""

import itertools

import torch
import torch.nn.functional as F

from gated_delta import (
    chunk_cumsum,
    chunk_fwd_h,
    chunk_fwd_o,
    chunk_gated_delta_rule,
    chunk_wy_matrix,
    fused_recurrent_gated_delta_rule,
    recompute_w_u,
)


def make_inputs(device, dtype=torch.bfloat16, *, B=1, T=70, H=2, HV=4, K=128, V=128, offsets=None):
    """Keyword arguments of the operator, with gates slow enough that the state matters."""
    generator = torch.Generator().manual_seed(T)

    def randn(*shape):
        return torch.randn(shape, generator=generator)

    inputs = {
        "q": F.normalize(randn(B, T, H, K), dim=-1).to(dtype),
        "k": F.normalize(randn(B, T, H, K), dim=-1).to(dtype),
        "v": randn(B, T, HV, V).to(dtype),
        "g": -0.1 * randn(B, T, HV).sigmoid(),
        "beta": randn(B, T, HV).sigmoid(),
        "initial_state": 0.1 * randn(len(offsets) - 1 if offsets else B, HV, K, V),
    }
    if offsets:
        inputs["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32)
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def with_raw_gates(x):
    """`x` with the tensors and options that turn on every fused activation."""
    per_head = torch.linspace(-1, 1, x["v"].shape[2], device=x["v"].device)
    fused = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
    raw = {"q": 3 * x["q"], "k": 3 * x["k"], "g": 40 * x["g"] + 2, "beta": x["beta"].logit()}
    return x | raw | {"A_log": per_head - 3, "dt_bias": -per_head} | dict.fromkeys(fused, True)


def stage_inputs(device, dtype, T=150):
    x = make_inputs(device, dtype, B=2, T=T, H=2, HV=2, K=48, V=80)
    del x["initial_state"]
    return x


def _activate(x, options):
    """q, k, g and beta after the activations that the options fuse."""
    q, k, ones = x["q"], x["k"], x["v"].new_ones(x["v"].shape[:3])
    g, beta = x.get("g", 0 * ones), x.get("beta", ones)
    if options.get("use_qk_l2norm_in_kernel"):
        q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (q, k))
    if options.get("use_gate_in_kernel"):
        g = -x["A_log"].exp() * F.softplus(g + x.get("dt_bias", 0))
    if options.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if options.get("allow_neg_eigval") else 1)
    return q, k, g, beta


def token_loop(**call):
    """o and the final state for either operator's keyword arguments, in float64 on the CPU.

    Autograd can follow it.
    """
    x = {name: t.cpu().double() for name, t in call.items() if torch.is_tensor(t)}
    q, k, g, beta = _activate(x, call)
    v = x["v"]
    (B, T, H, K), (HV, V) = q.shape, v.shape[2:]
    key_heads = torch.arange(HV) % H if call.get("tiled_heads") else torch.arange(HV) // (HV // H)
    q, k = q[:, :, key_heads], k[:, :, key_heads]
    scale = K**-0.5 if call.get("scale") is None else call["scale"]
    if "cu_seqlens" in x:
        spans = [(0, *span) for span in itertools.pairwise(x["cu_seqlens"].long().tolist())]
    else:
        spans = [(b, 0, T) for b in range(B)]

    log_decay = g[..., None, None]
    if "gk" in x:
        log_decay = log_decay + x["gk"][..., None]
    if "gv" in x:
        log_decay = log_decay + x["gv"][..., None, :]
    beta = beta[..., None] if beta.ndim == 3 else beta

    o, states = torch.zeros_like(v), v.new_zeros(len(spans), HV, K, V)
    if "initial_state" in x:
        states.copy_(x["initial_state"].mT if call.get("state_v_first") else x["initial_state"])
    for n, (b, start, end) in enumerate(spans):
        state = states[n].clone()
        for t in range(start, end):
            key = k[b, t, :, None]
            state = state * log_decay[b, t].exp()
            state = state.baddbmm(key.mT, beta[b, t, :, None] * (v[b, t, :, None] - key @ state))
            o[b, t] = scale * (q[b, t, :, None] @ state)[:, 0]
        states[n] = state
    return o, states.mT if call.get("state_v_first") else states


def tolerance(*dtypes):
    """The relative RMS error allowed when q, k and v have these dtypes."""
    return 1e-4 if all(dtype == torch.float32 for dtype in dtypes) else 0.012


def assert_close(actual, expected, limit, over):
    """Relative RMS error over the dimensions `over`, judged apart for each of the others."""
    assert actual.shape == expected.shape
    expected = expected.cpu().double()
    error = torch.linalg.vector_norm(actual.cpu().double() - expected, dim=over)
    size = torch.linalg.vector_norm(expected, dim=over)
    assert (error <= limit * size).all(), f"relative errors {error / size} exceed {limit}"


def assert_matches_loop(results, **call):
    """Judges o and the final state for each sequence and head."""
    o, final_state = results
    expected_o, expected_state = token_loop(**call)
    limit = tolerance(*(call[name].dtype for name in "qkv"))
    assert (o.dtype, final_state.dtype) == (call["q"].dtype, torch.float32)
    assert o.is_contiguous()
    assert final_state.is_contiguous()
    inner = [] if call.get("cu_seqlens") is None else call["cu_seqlens"].tolist()
    for start, end in itertools.pairwise([0, *inner, o.shape[1]]):
        assert_close(o[:, start:end], expected_o[:, start:end], limit, over=(1, 3))
    assert_close(final_state, expected_state, limit, over=(2, 3))


def run(**call):
    """o and the final state."""
    return chunk_gated_delta_rule(**call, output_final_state=True)


def recur(**call):
    """o and the final state, from the recurrent operator."""
    return fused_recurrent_gated_delta_rule(**call, output_final_state=True)


def chain(q, k, v, g, beta, scale=None):
    """The results of every stage, by name."""
    g = chunk_cumsum(g)
    A = chunk_wy_matrix(k, beta, g)
    w, u = recompute_w_u(k, v, beta, A, g)
    h, v_new = chunk_fwd_h(k, w, u, g)
    o = chunk_fwd_o(q, k, v_new, h, g, scale)
    return {"g": g, "A": A, "w": w, "u": u, "h": h, "v_new": v_new, "o": o}


def check(**call):
    assert_matches_loop(run(**call), **call)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def captured(call):
    """A CUDA graph of `call()`, and the results that its replays refill."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return graph, results
