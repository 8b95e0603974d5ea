"""The chunked operator under autograd: a forward op that saves, and the backward op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._allocation import Allocator
from ._arguments import Input
from ._operands import (
    CHUNK_OPTIONS,
    INPUTS,
    OUTPUT_FINAL_STATE,
    POSITION,
    allocate_results,
    sequence_count,
)
from ._operation import Operation, Outputs, without_derivative

# The backward op's results, in its order. It computes the optional ones only on request.
_ALWAYS = ("q", "k", "v", "beta")
_OPTIONAL = ("g", "initial_state", "A_log", "dt_bias")

_SEGMENT = 128
_FRAGMENT_SIDE = 16


def _round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


def saved_bytes(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> int:
    """What the C plan reports, for shapes that may be symbolic: see src/core/saved_layout.hpp."""
    if not q.is_cuda:
        return 0
    B, T, HV, V = v.shape
    if cu_seqlens is None:
        segments = B * ((T + _SEGMENT - 1) // _SEGMENT)
    else:
        segments = T // _SEGMENT + sequence_count(B, cu_seqlens)
    planes = 1 if q.dtype == k.dtype == v.dtype != torch.float32 else 2
    rows = _round_up(V, _FRAGMENT_SIDE)
    columns = _round_up(q.shape[3], _FRAGMENT_SIDE) + _SEGMENT
    return segments * HV * planes * rows * columns * torch.bfloat16.itemsize


def _allocate_forward(
    tensors: Sequence[Any], options: Sequence[Any], allocator: Allocator
) -> Outputs:
    q, k, v = tensors[:3]
    saved = q.new_empty(saved_bytes(q, k, v, tensors[POSITION["cu_seqlens"]]), dtype=torch.uint8)
    return *allocate_results(tensors, options, allocator), saved


def _allocate_gradients(tensors: Sequence[Any], options: Sequence[Any], _: Allocator) -> Outputs:
    wanted = (True,) * len(_ALWAYS) + tuple(options[len(CHUNK_OPTIONS) :])
    inputs = (tensors[POSITION[name]] for name in _ALWAYS + _OPTIONAL)
    return tuple(x.new_empty(x.shape) if w else None for x, w in zip(inputs, wanted, strict=True))


_forward = Operation(
    "_chunk_saving",
    inputs=INPUTS,
    options=(*CHUNK_OPTIONS, OUTPUT_FINAL_STATE),
    returns="(Tensor, Tensor?, Tensor)",
    allocate=_allocate_forward,
)
_backward = Operation(
    "_chunk_backward",
    inputs=(
        *INPUTS,
        Input("saved", "bytes", dtypes=(torch.uint8,)),
        Input("d_o", "B, T, HV, V", optional=True),
        Input("d_final_state", "N, HV, K, V", optional=True),
    ),
    options=(*CHUNK_OPTIONS, *(f"bool needs_d_{name}" for name in _OPTIONAL)),
    returns="(Tensor, Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    allocate=_allocate_gradients,
)


class DifferentiableRule(torch.autograd.Function):
    """Takes the arguments of `torch.ops.gated_delta.chunk_gated_delta_rule`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Outputs:
        o, final_state, saved = _forward.op(*arguments)
        ctx.save_for_backward(*arguments[: len(INPUTS)], saved)
        *ctx.options, _, ctx.backend = arguments[len(INPUTS) :]
        ctx.set_materialize_grads(False)
        return o, final_state

    @staticmethod
    def backward(ctx: Any, d_o: Tensor | None, d_final_state: Tensor | None) -> Outputs:
        # The GPU kernels take any strides, but gather a broadcast gradient, such as that of
        # o.sum(), several times slower than PyTorch copies it.
        if d_o is not None and d_o.is_cuda and (d_o.stride(-1) != 1 or 0 in d_o.stride()):
            d_o = d_o.contiguous()
        wanted = [ctx.needs_input_grad[POSITION[name]] for name in _OPTIONAL]
        options = (*ctx.options, *wanted, ctx.backend)
        results = without_derivative(
            "chunk_gated_delta_rule has no second derivative",
            lambda *tensors: _backward.op(*tensors, *options),
            (*ctx.saved_tensors, d_o, d_final_state),
        )
        gradients = [None] * len(ctx.needs_input_grad)
        for name, gradient in zip(_ALWAYS + _OPTIONAL, results, strict=True):
            gradients[POSITION[name]] = gradient
        return tuple(gradients)
