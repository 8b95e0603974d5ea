"""ggml's operator as a graph of one node, called through ctypes."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from batches import Arguments

_FLOAT32 = 0
_GRAPH_BYTES = 256 << 20  # Each call also takes a little scratch from the context.


class _ContextOptions(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# The argument types of the functions that we call.
_SIGNATURES: dict[str, list[type]] = {
    "ggml_init": [_ContextOptions],
    "ggml_free": [c_void_p],
    "ggml_new_tensor_4d": [c_void_p, c_int, *[c_int64] * 4],
    "ggml_get_data": [c_void_p],
    "ggml_gated_delta_net": [*[c_void_p] * 7, c_int64],
    "ggml_new_graph": [c_void_p],
    "ggml_build_forward_expand": [c_void_p, c_void_p],
    "ggml_graph_compute_with_ctx": [c_void_p, c_void_p, c_int],
}


def _load(folder: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(folder.resolve() / "libggml-cpu.so"))
    for name, types in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = types, c_void_p
    return library


def bind(folder: Path, x: Arguments) -> Callable[[], tuple[Tensor, Tensor]]:
    """Copies the inputs into ggml once. Each call then overwrites one o and one final state."""
    ggml = _load(folder)
    inputs = [x["q"], x["k"], x["v"], x["g"][..., None], x["beta"][..., None]]
    inputs.append(x["initial_state"].mT)  # ggml's states have values first
    size = 2 * sum(tensor.nbytes for tensor in inputs) + _GRAPH_BYTES
    context = ggml.ggml_init(_ContextOptions(size, None, False))

    def elements(node: int, count: int) -> Tensor:
        memory = (ctypes.c_float * count).from_address(ggml.ggml_get_data(node))
        return torch.frombuffer(memory, dtype=torch.float32)

    nodes = [ggml.ggml_new_tensor_4d(context, _FLOAT32, *each.shape[::-1]) for each in inputs]
    for node, tensor in zip(nodes, inputs, strict=True):
        elements(node, tensor.numel()).copy_(tensor.flatten())
    result = ggml.ggml_gated_delta_net(context, *nodes, 1)
    graph = ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, result)
    sizes = [x["v"].numel(), inputs[-1].numel()]
    o, state = elements(result, sum(sizes)).tensor_split(sizes[:1])
    outputs = o.view(x["v"].shape), state.view(inputs[-1].shape).mT

    def call() -> tuple[Tensor, Tensor]:
        ggml.ggml_graph_compute_with_ctx(context, graph, torch.get_num_threads())
        return outputs

    weakref.finalize(call, ggml.ggml_free, context)
    return call
