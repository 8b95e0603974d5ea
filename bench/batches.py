"""Packed prefill batches in bfloat16, and their float64 results."""

import collections
import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gated_delta import reference

Arguments = dict[str, Any]

_MAX_CHECKED_TOKENS = 8192
_MAX_CHECKED_CHANNEL_TOKENS = 128
SLOW = 1e-4
SLOW_CHANNELS = -9.0


class Batch(NamedTuple):
    key_heads: int
    value_heads: int
    lengths: list[int]
    key_dim: int = 128
    value_dim: int = 128
    decay: float = 1 / 16  # the scale of the gates
    lowest_bias: float | None = None  # if given, each channel has a gate; see with_channel_gates

    @property
    def label(self) -> str:
        counts = collections.Counter(self.lengths)
        shape = " + ".join(f"{count} x {length}" for length, count in counts.items())
        gates = ", slow gates" if self.decay <= SLOW else ""
        heads = f"{self.key_heads}/{self.value_heads} heads"
        return f"{heads}, {shape if len(counts) <= 3 else 'ragged'}{gates}"

    def arguments(self, device: str) -> Arguments:
        """Keyword arguments of FLA's `chunk_gated_delta_rule`."""
        torch.manual_seed(0)
        H, HV, lengths, K, V, decay, lowest_bias = self
        T = sum(lengths)
        bfloat16: Arguments = {"device": device, "dtype": torch.bfloat16}
        g = F.softplus(torch.randn(1, T, HV, device=device)) * -decay
        g[..., ::4] = 0  # Heads that never forget leave nothing to gain by dropping history.
        offsets = [0, *itertools.accumulate(lengths)]
        x = {
            "q": F.normalize(torch.randn(1, T, H, K, **bfloat16), dim=-1),
            "k": F.normalize(torch.randn(1, T, H, K, **bfloat16), dim=-1),
            "v": torch.randn(1, T, HV, V, **bfloat16),
            "g": g,
            "beta": torch.randn_like(g).sigmoid(),
            "initial_state": torch.randn(len(lengths), HV, K, V, device=device),
            "cu_seqlens": torch.tensor(offsets, dtype=torch.int32, device=device),
            "output_final_state": True,
        }
        return x if lowest_bias is None else with_channel_gates(x, lowest_bias)


RAGGED = [9000, 4100, 1500, 700, 513, 300, 129, 64, 50, 17, 10, 1]

# The head counts are those of the Qwen3.5 family; 2/8 is its largest model on eight GPUs.
PREFILL = [
    *(Batch(16, 32, [length] * 8) for length in (4096, 1024)),
    *(Batch(16, 32, [length]) for length in (32768, 8192, 2048, 256)),
    Batch(16, 32, RAGGED),
    *(Batch(16, value_heads, [8192]) for value_heads in (16, 48, 64)),
    *(Batch(2, 8, [length]) for length in (32768, 4096)),
]
# What engines send: one prompt, a few, and prompts beside rows that decode.
SERVING = [
    *(Batch(16, 32, [length]) for length in (100, 500, 1000, 4000)),
    Batch(2, 8, [1000]),
    Batch(4, 16, [2000]),
    Batch(16, 64, [500]),
    Batch(16, 32, [500] * 4),
    *(Batch(16, 32, [2048] + [1] * rows) for rows in (8, 64)),
    Batch(8, 16, [1500, 400] + [4] * 16),
    *(Batch(*heads, [4000], decay=SLOW) for heads in ((16, 32), (2, 8))),
]
TRAINING = [
    Batch(16, 32, [4096] * 8),
    Batch(16, 32, [8192]),
    Batch(16, 32, RAGGED),
    Batch(16, 16, [2048] * 4),
    Batch(4, 8, [32768]),
]


def with_channel_gates(x: Arguments, lowest_bias: float = SLOW_CHANNELS) -> Arguments:
    """Gates of Kimi Delta Attention's form, bounded at -5. A channel with a low bias is slow."""
    torch.manual_seed(0)
    raw = x["g"].new_empty(*x["g"].shape, x["k"].shape[3]).normal_()
    bias = torch.linspace(lowest_bias, 0, raw.shape[3], device=raw.device)
    return x | {"g": -5 * (raw + bias).sigmoid()}


def has_channel_gates(x: Arguments) -> bool:
    return bool(x["g"].ndim == x["k"].ndim)


def moved_bytes(x: Arguments) -> int:
    """Every input read once; o and the final state written once."""
    inputs = [value for value in x.values() if isinstance(value, Tensor)]
    return sum(tensor.nbytes for tensor in [*inputs, x["v"], x["initial_state"]])


def expected_start(x: Arguments, most_tokens: int = _MAX_CHECKED_TOKENS) -> Tensor:
    """The float64 output [tokens, HV, V] of the first sequence's first tokens."""
    tokens = min(int(x["cu_seqlens"][1]), most_tokens)
    if has_channel_gates(x):
        tokens = min(tokens, _MAX_CHECKED_CHANNEL_TOKENS)
    start = reference.activate(
        **{name: x[name][:, :tokens] for name in ("q", "k", "v", "g", "beta")}
    )
    return reference.fused_forward(*start, initial_state=x["initial_state"][:1])[0][0]


def relative_error(o: Tensor, expected: Tensor) -> float:
    """The RMS error of the start of o, with or without a batch dimension, over the RMS expected."""
    start = o.flatten(0, -3)[: len(expected)]
    return float(torch.dist(start.detach().double(), expected) / expected.norm())
