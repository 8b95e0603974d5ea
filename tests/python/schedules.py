"""Runs a call by a named schedule, and judges it against the chunked reference in float64."""

import torch

from gated_delta import chunk_gated_delta_rule, plan, reference
from oracle import assert_close, make_inputs, run


def portable_inputs(dtype=torch.bfloat16, **sizes):
    """Of every four heads, one never decays and one does so slowly."""
    x = make_inputs("cuda", dtype, **sizes)
    x["g"][..., 0::4] = 0
    x["g"][..., 1::4] *= 0.1
    return x | {"backend": "portable"}


def run_as(method, **x):
    assert method in plan(chunk_gated_delta_rule, **x, output_final_state=True).reason
    return run(**x)


def expected(x):
    group = x["v"].shape[2] // x["q"].shape[2]
    q, k = (x[name].repeat_interleave(group, 2) for name in "qk")
    return reference.fused_forward(q, k, x["v"], x["g"], x["beta"], None, x["initial_state"])


def assert_right_everywhere(results, x, limit=0.012):
    """For each head and value column: every 256 tokens of o, and the final state."""
    (o, state), (expected_o, expected_state) = results, expected(x)
    assert_close(o.unflatten(1, (-1, 256)), expected_o.unflatten(1, (-1, 256)), limit, over=2)
    assert_close(state, expected_state, limit, over=2)
