"""Two ways to get an empty, contiguous tensor of four axes on the device of another."""

from collections.abc import Callable

import torch
from torch import Tensor

Empty = Callable[[Tensor, int, int, int, int, torch.dtype], Tensor]

_empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def traceable_empty(like: Tensor, a: int, b: int, c: int, d: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty(a, b, c, d, dtype=dtype)


def quick_empty(like: Tensor, a: int, b: int, c: int, d: int, dtype: torch.dtype) -> Tensor:
    """For real tensors only.

    Inductor's allocation function skips the argument parser and the dispatcher, which cost more
    than the allocation does. It serves only the current CUDA device.
    """
    if 0 <= like.get_device() == torch._C._cuda_getDevice():
        strides = ((b or 1) * c * d, c * d, d, 1)
        tensor: Tensor = _empty_strided_cuda((a, b, c, d), strides, dtype)
        return tensor
    return like.new_empty(a, b, c, d, dtype=dtype)
