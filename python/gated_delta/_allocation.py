"""Two ways to allocate outputs on the device of a tensor.

Each returns a function of (shape, its contiguous strides, dtype) that gives an empty tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Empty = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
Allocator = Callable[[Tensor], Empty]

_inductor: Any = torch._C._dynamo.guards
_empty_on_cpu: Empty = _inductor._empty_strided_cpu
_empty_on_current_gpu: Empty = _inductor._empty_strided_cuda


def traceable_allocator(like: Tensor) -> Empty:
    return lambda shape, _, dtype: like.new_empty(shape, dtype=dtype)


def quick_allocator(like: Tensor) -> Empty:
    """For real tensors only.

    The functions that Inductor's code allocates with skip the argument parser and the dispatcher,
    which take half of torch.empty's time.
    """
    device = like.get_device()
    if device < 0:
        return _empty_on_cpu
    if device == torch._C._cuda_getDevice():
        return _empty_on_current_gpu
    return traceable_allocator(like)
