"""Prefill two packed prompts, then continue them from their states."""

import torch

import gated_delta

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def layer_inputs(tokens: int) -> list[torch.Tensor]:
    """q, k, v, g and beta for 2 key heads and 4 value heads of 128."""
    q, k = torch.randn(2, 1, tokens, 2, 128, device=device, dtype=torch.bfloat16)
    v = torch.randn(1, tokens, 4, 128, device=device, dtype=torch.bfloat16)
    g = -0.1 * torch.rand(1, tokens, 4, device=device)
    beta = torch.rand(1, tokens, 4, device=device)
    return [q, k, v, g, beta]


q, k, v, g, beta = layer_inputs(300)
print(gated_delta.plan(gated_delta.chunk_gated_delta_rule, q, k, v, g, beta))

state = None
for offsets in ([0, 100, 300], [0, 20, 50]):
    q, k, v, g, beta = layer_inputs(offsets[-1])
    o, state = gated_delta.chunk_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=torch.tensor(offsets, device=device),
    )
    assert state is not None
    print(f"o {list(o.shape)}, state {list(state.shape)}")
