"""The inputs, options and results that the chunked and the recurrent operator share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._allocation import Empty
from ._arguments import INTEGERS, Input
from ._operation import Outputs

# Every op of the two operators takes these first, and these options first.
INPUTS = (
    Input("q", "B, T, H, K"),
    Input("k", "B, T, H, K"),
    Input("v", "B, T, HV, V"),
    Input("g", "B, T, HV", optional=True),
    Input("beta", "B, T, HV"),
    Input("initial_state", "N, HV, K, V", optional=True),
    Input("cu_seqlens", "N + 1", optional=True, dtypes=INTEGERS),
    Input("A_log", "HV", optional=True),
    Input("dt_bias", "HV", optional=True),
)
OPTIONS = (
    "float? scale",
    "bool use_qk_l2norm",
    "bool use_beta_sigmoid",
    "bool allow_neg_eigval",
    "bool state_v_first",
    "bool tiled_heads",
)
CHUNK_OPTIONS = (*OPTIONS, "bool batch_invariant")
OUTPUT_FINAL_STATE = "bool output_final_state"  # comes last, because the binding does not read it

POSITION = {each.name: position for position, each in enumerate(INPUTS)}
_CU_SEQLENS = POSITION["cu_seqlens"]
_STATE_V_FIRST = OPTIONS.index("bool state_v_first")


def check_activations(
    g: object, A_log: object, use_gate: object, use_beta_sigmoid: object, allow_neg_eigval: object
) -> None:
    """Raise if a fused activation lacks what it needs."""
    if allow_neg_eigval and not use_beta_sigmoid:
        raise ValueError("allow_neg_eigval: needs use_beta_sigmoid_in_kernel=True")
    if use_gate and (A_log is None or g is None):
        raise ValueError("use_gate_in_kernel: needs both g and A_log")


def sequence_count(batch: int, cu_seqlens: Tensor | None) -> int:
    return batch if cu_seqlens is None else max(cu_seqlens.numel() - 1, 0)


def new_o(v: Tensor, dtype: torch.dtype, empty: Empty) -> Tensor:
    B, T, HV, V = v.shape
    return empty(v, B, T, HV, V, dtype)


def new_states(tensors: Sequence[Any], options: Sequence[Any], empty: Empty) -> Tensor:
    """An empty float32 state for each sequence."""
    q, v = tensors[0], tensors[2]
    B, _, HV, V = v.shape
    N, K = sequence_count(B, tensors[_CU_SEQLENS]), q.shape[3]
    if options[_STATE_V_FIRST]:
        return empty(v, N, HV, V, K, torch.float32)
    return empty(v, N, HV, K, V, torch.float32)


def allocate_results(tensors: Sequence[Any], options: Sequence[Any], empty: Empty) -> Outputs:
    """The chunked operator's o, and its final state if the last option asks for one."""
    o = new_o(tensors[2], tensors[0].dtype, empty)
    return o, new_states(tensors, options, empty) if options[-1] else None
