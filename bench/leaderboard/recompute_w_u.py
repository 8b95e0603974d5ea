"""GPU MODE leaderboard entry: (k, v, beta, A, g) -> (w, u)."""

from torch import Tensor

from gated_delta import recompute_w_u


def custom_kernel(data: tuple[Tensor, Tensor, Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return recompute_w_u(*data)
