"""GPU MODE leaderboard entry: (k, w, u, g) -> (h, v_new)."""

from torch import Tensor

from gated_delta import chunk_fwd_h


def custom_kernel(data: tuple[Tensor, Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return chunk_fwd_h(*data)
