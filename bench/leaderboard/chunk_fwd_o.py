"""GPU MODE leaderboard entry: (q, k, v_new, h, g) -> o."""

from torch import Tensor

from gated_delta import chunk_fwd_o


def custom_kernel(data: tuple[Tensor, Tensor, Tensor, Tensor, Tensor]) -> Tensor:
    return chunk_fwd_o(*data)
