"""Each library's public prefill function, bound to one batch.

A peer's preferred layout is prepared here, before any timing.
"""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterable
from typing import Any

import gated_delta
from batches import Arguments, has_channel_gates

BoundCall = functools.partial[Any]


def ours(x: Arguments, backend: str = "auto") -> BoundCall:
    function = gated_delta.chunk_kda if has_channel_gates(x) else gated_delta.chunk_gated_delta_rule
    return functools.partial(function, **x, backend=backend)


def _fla(x: Arguments) -> BoundCall:
    os.environ.setdefault("FLA_FLASH_QLA", "0")  # or FLA hands the call to FlashQLA
    os.environ.setdefault("FLA_FLASH_KDA", "0")
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    if has_channel_gates(x):
        return functools.partial(chunk_kda, **x, safe_gate=True)  # its fast path needs the bound
    return functools.partial(chunk_gated_delta_rule, **x)


def _flash_qla(x: Arguments) -> BoundCall:
    os.environ.setdefault("TILELANG_PRINT_ON_COMPILATION", "0")
    from flash_qla import chunk_gated_delta_rule

    return functools.partial(chunk_gated_delta_rule, **x)


def _serving_layout(x: Arguments) -> Arguments:
    """No batch dimension, and V-first states."""
    unbatched = {name: x[name].squeeze(0) for name in ("q", "k", "v", "g", "beta")}
    return x | unbatched | {"initial_state": x["initial_state"].mT.contiguous()}


def _flashinfer(x: Arguments) -> BoundCall:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    x = _serving_layout(x)
    x["g"] = x["g"].exp()  # It takes the decay, not its log.
    x["max_seqlen"] = x["cu_seqlens"].diff().max().item()
    return functools.partial(chunk_gated_delta_rule, **x)


def _cudnn(x: Arguments) -> BoundCall:
    from cudnn.linear_attention.ops import gated_delta_net, kimi_delta_attention

    x = _serving_layout(x)
    for name in ("q", "k"):  # On Hopper it needs as many key heads as value heads.
        x[name] = x[name].repeat_interleave(x["v"].shape[1] // x[name].shape[1], dim=1)
    return functools.partial(kimi_delta_attention if has_channel_gates(x) else gated_delta_net, **x)


OURS: dict[str, Callable[[Arguments], BoundCall]] = {
    "gated_delta": ours,
    "portable": functools.partial(ours, backend="portable"),
}
# Keyed by the name that each is imported under.
PEERS = {"flashinfer": _flashinfer, "flash_qla": _flash_qla, "cudnn": _cudnn, "fla": _fla}
CONTENDERS = OURS | PEERS


def installed(names: Iterable[str] = CONTENDERS) -> list[str]:
    return [name for name in names if name in OURS or importlib.util.find_spec(name)]
