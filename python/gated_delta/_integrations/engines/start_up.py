"""What both plugins check and say before an engine takes its first request."""

from collections.abc import Iterable

import torch

from ..._ops.step import decode_step
from ..._runtime.plan import plan
from .mixer import Mixer

_USUAL_PROMPT = 1024  # tokens


def cannot_serve(names: Iterable[str]) -> ValueError:
    return ValueError(
        f"gated-delta cannot serve {', '.join(names)}. Change the configuration, or unset "
        "GDN_PLUGIN to run the engine's own kernels."
    )


def refuse(in_use: dict[str, object]) -> None:
    """Raises with the name of every feature whose value is true."""
    if names := [name for name, used in in_use.items() if used]:
        raise cannot_serve(names)


def summary(layers: int, mixer: Mixer, dtype: torch.dtype) -> str:
    """The log line. It raises if the library cannot run these sizes, dtypes or this device."""
    x = mixer.state.new_empty((1, _USUAL_PROMPT, len(mixer.conv_weight)), dtype=dtype)
    a = x[..., : mixer.dt_bias.numel()].unflatten(-1, mixer.dt_bias.shape)
    b = x[..., : len(mixer.A_log)]
    slots = x.new_zeros(1, dtype=torch.int32)
    token = x[:, :1], a[:, :1], b[:, :1]
    try:
        rule = mixer.rule_options(x, a, b)
        prefill = plan(mixer.chunked, **rule, read_slots=slots, write_slots=slots)
        decode = plan(decode_step, *token, **mixer.step_options(), slots=slots)
    except (TypeError, ValueError, RuntimeError) as error:
        raise cannot_serve([f"this model on {x.device} ({error})"]) from error
    kind = "Kimi Delta Attention" if mixer.has_channel_gates else "Gated DeltaNet"
    return (
        f"gated-delta runs {layers} {kind} layers: prefill on the {prefill.backend} "
        f"back end, decode on the {decode.backend} back end"
    )
