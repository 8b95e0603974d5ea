"""State pools as engines keep them, and what the token loop says they should hold."""

import torch

from oracle import assert_close, token_loop, tolerance

PER_TOKEN = ("q", "k", "v", "g", "beta")


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def make_pool(x, slots, dtype=torch.float32):
    """Random V-first states for the heads of `x`, with gaps between slots as in a paged cache."""
    K, (HV, V) = x["q"].shape[3], x["v"].shape[2:]
    pages = 0.1 * torch.randn(slots, HV * V * K + 64, generator=torch.Generator().manual_seed(0))
    return pages.to(x["v"].device, dtype)[:, :-64].unflatten(1, (HV, V, K))


def alone(x, tokens, state):
    """The loop's outputs [tokens, HV, V] and V-first state for a sequence of tokens of `x`."""
    rows = {name: x[name].flatten(0, 1)[None, list(tokens)] for name in PER_TOKEN}
    start = None if state is None else state[None]
    o, final_state = token_loop(
        **x | rows | {"initial_state": start, "cu_seqlens": None, "state_v_first": True}
    )
    return o[0], final_state[0]


def assert_continues(x, tokens, start, o=None, state=None):
    """Judges those rows of `o`, and `state`, against the tokens run alone from `start`."""
    expected_o, expected_state = alone(x, tokens, start)
    if o is not None:
        assert_close(o.flatten(0, 1)[list(tokens)], expected_o, tolerance(o.dtype), over=(0, 2))
    if state is not None:
        assert_close(state, expected_state, tolerance(x["v"].dtype, state.dtype), over=(1, 2))


def changed_slots(pool, before):
    same = (pool == before) | (pool.isnan() & before.isnan())
    return (~same).flatten(1).any(1).nonzero().flatten().tolist()
