"""The whole operator, with the signature of flash-linear-attention (FLA) 0.6.2."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import INTEGERS, Input, to_scale
from ._operation import Operation, Outputs


def _allocate(tensors: Sequence[Any], options: Sequence[Any]) -> Outputs:
    q, _, v, _, _, _, cu_seqlens, _, _ = tensors
    _, _, _, _, state_v_first, _, _, output_final_state = options
    B, T, HV, V = v.shape
    o = q.new_empty(B, T, HV, V)
    if not output_final_state:
        return o, None
    K = q.shape[3]
    N = B if cu_seqlens is None else max(cu_seqlens.numel() - 1, 0)
    rows, columns = (V, K) if state_v_first else (K, V)
    return o, q.new_empty(N, HV, rows, columns, dtype=torch.float32)


_rule = Operation(
    "chunk_gated_delta_rule",
    inputs=(
        Input("q", "B, T, H, K"),
        Input("k", "B, T, H, K"),
        Input("v", "B, T, HV, V"),
        Input("g", "B, T, HV", optional=True),
        Input("beta", "B, T, HV"),
        Input("initial_state", "N, HV, K, V", optional=True),
        Input("cu_seqlens", "N + 1", optional=True, dtypes=INTEGERS),
        Input("A_log", "HV", optional=True),
        Input("dt_bias", "HV", optional=True),
    ),
    options=(
        "float? scale",
        "bool use_qk_l2norm",
        "bool use_beta_sigmoid",
        "bool allow_neg_eigval",
        "bool state_v_first",
        "bool tiled_heads",
        "bool batch_invariant",
        "bool output_final_state",  # last, because only _allocate reads it
    ),
    returns="(Tensor, Tensor?)",
    allocate=_allocate,
)


def _apply_retired_options(kwargs: dict[str, Any], state_v_first: bool) -> bool:
    """Treat FLA's retired keywords as FLA does, and return the resulting `state_v_first`."""
    if "head_first" in kwargs:
        raise DeprecationWarning("head_first is not accepted: tensors are [B, T, H, ...]")
    if "transpose_state_layout" not in kwargs:
        return state_v_first
    if state_v_first:
        raise ValueError("transpose_state_layout is the old name of state_v_first: pass only one")
    warnings.warn("transpose_state_layout is now state_v_first", DeprecationWarning, stacklevel=3)
    return bool(kwargs["transpose_state_layout"])


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    tiled_heads: bool = False,
    batch_invariant: bool = False,
    backend: str = "auto",
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule. For each token, with a K x V state S for each sequence and value head:

        S = exp(g) S;   S = S + k (beta (v - S^T k))^T;   o = scale S^T q

    Each floating-point tensor may be float32, bfloat16 or float16, with any strides.

    Args:
        q: [B, T, H, K].
        k: [B, T, H, K].
        v: [B, T, HV, V], where HV is a multiple of H.
        g: [B, T, HV], the natural log of the decay; None for no decay.
        beta: [B, T, HV].
        scale: K^-0.5 if None.
        initial_state: [N, HV, K, V], never modified; zeros if None.
        output_final_state: Also return the state after each sequence.
        use_qk_l2norm_in_kernel: q and k become x / sqrt(sum x^2 + 1e-6).
        use_beta_sigmoid_in_kernel: beta becomes sigmoid(beta).
        allow_neg_eigval: With use_beta_sigmoid_in_kernel, beta becomes 2 sigmoid(beta).
        state_v_first: Both states are [N, HV, V, K].
        cu_seqlens: [N + 1] offsets of packed sequences, int32 or int64, with B = 1.
        use_gate_in_kernel: g becomes -exp(A_log) softplus(g + dt_bias).
        A_log: [HV], needed by use_gate_in_kernel and unused without it.
        dt_bias: [HV], optional with use_gate_in_kernel and unused without it.
        tiled_heads: Value head j reads key head j % H, not j // (HV / H).
        batch_invariant: A sequence's bits do not depend on the rest of the batch.
        backend: "auto", "cpu", "portable" or "hopper".
        cp_context, return_intermediate_states: FLA options that raise when they are on.
        cu_seqlens_cpu, chunk_indices, disable_recompute, use_graph, max_num_seqs, chunk_size:
            FLA's hints, which cannot change the result.
        **kwargs: Ignored, as in FLA.

    Returns:
        o, [B, T, HV, V] in q's dtype, and the float32 final state or None.
    """
    if kwargs:
        state_v_first = _apply_retired_options(kwargs, state_v_first)
    if cp_context is not None:
        raise NotImplementedError("cp_context: context parallelism is not supported")
    if return_intermediate_states:
        raise NotImplementedError("return_intermediate_states is not supported")
    if chunk_size not in (64, 32, 16):
        raise ValueError(f"chunk_size: expected 16, 32 or 64, got {chunk_size!r}")
    if use_graph and cu_seqlens is not None and max_num_seqs not in (None, len(cu_seqlens) - 1):
        raise ValueError(f"max_num_seqs: expected {len(cu_seqlens) - 1}, got {max_num_seqs!r}")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval: needs use_beta_sigmoid_in_kernel=True")
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    elif A_log is None or g is None:
        raise ValueError("use_gate_in_kernel: needs both g and A_log")

    options = (
        None if scale is None else to_scale(scale),
        bool(use_qk_l2norm_in_kernel),
        bool(use_beta_sigmoid_in_kernel),
        bool(allow_neg_eigval),
        bool(state_v_first),
        bool(tiled_heads),
        bool(batch_invariant),
        bool(output_final_state),
    )
    tensors = (q, k, v, g, beta, initial_state, cu_seqlens, A_log, dt_bias)
    o, final_state = _rule.call(tensors, options, backend)
    return o, final_state
