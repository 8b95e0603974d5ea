"""Gated DeltaNet kernels for PyTorch, on CPUs and NVIDIA GPUs."""

from ._native import binding as _binding
from ._plan import Plan, plan
from ._recurrent import fused_recurrent_gated_delta_rule
from ._rule import chunk_gated_delta_rule
from ._stages import chunk_cumsum, chunk_fwd_h, chunk_fwd_o, chunk_wy_matrix, recompute_w_u

__all__ = [
    "Plan",
    "chunk_cumsum",
    "chunk_fwd_h",
    "chunk_fwd_o",
    "chunk_gated_delta_rule",
    "chunk_wy_matrix",
    "fused_recurrent_gated_delta_rule",
    "plan",
    "recompute_w_u",
]

__version__: str = str(_binding.version())
