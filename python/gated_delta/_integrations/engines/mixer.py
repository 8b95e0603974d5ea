"""What both plugins run between a layer's projections."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ... import (
    causal_conv1d,
    chunk_gated_delta_rule,
    chunk_kda,
    decode_step,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)

Operator = Callable[..., tuple[Tensor, Tensor | None]]

CHECKPOINT_ALIGNMENT = 64
# Both engines give slot 0 to no request, and point padding rows at it or at a negative slot.
PADDING_SLOT = 0


class Mixer(NamedTuple):
    """A layer's weights and pools, on one tensor-parallel rank.

    Both engines may replace these tensors while they run, so a plugin builds one for each call.
    """

    A_log: Tensor  # [HV]
    dt_bias: Tensor  # [HV], or [HV, K] with channel gates
    conv_weight: Tensor  # [D, W]
    conv_bias: Tensor | None  # [D]
    conv_state: Tensor  # [S, D, L], whose first W - 1 columns are the history outside drafts
    state: Tensor  # [S, HV, V, K]
    lower_bound: float | None = None  # of channel gates
    allow_neg_eigval: bool = False

    @property
    def has_channel_gates(self) -> bool:
        return self.dt_bias.ndim == 2

    @property
    def chunked(self) -> Operator:
        return chunk_kda if self.has_channel_gates else chunk_gated_delta_rule

    @property
    def recurrent(self) -> Operator:
        return fused_recurrent_kda if self.has_channel_gates else fused_recurrent_gated_delta_rule

    def step_options(self) -> dict[str, Any]:
        return self._asdict() | {
            "rolling_window": True,
            "state_v_first": True,
            "padding_slot": PADDING_SLOT,
        }

    def rule_options(self, y: Tensor, a: Tensor, b: Tensor) -> dict[str, Any]:
        """For either operator, from the convolution's output [B, T, D] and the raw gates."""
        _, value_heads, V, K = self.state.shape
        key_channels = (y.shape[-1] - value_heads * V) // 2
        q, k, v = y.split_with_sizes((key_channels, key_channels, value_heads * V), -1)
        bound = {"lower_bound": self.lower_bound} if self.has_channel_gates else {}
        return {
            "q": q.unflatten(-1, (-1, K)),
            "k": k.unflatten(-1, (-1, K)),
            "v": v.unflatten(-1, (-1, V)),
            "g": a,
            "beta": b,
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "use_gate_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
            "use_qk_l2norm_in_kernel": True,
            "allow_neg_eigval": self.allow_neg_eigval,
            "initial_state": self.state,
            "state_v_first": True,
            "padding_slot": PADDING_SLOT,
            **bound,
        }

    def step(self, x: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        return decode_step(x, a, b, **self.step_options() | options)

    def prefill(
        self,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        out: Tensor | None,
        slots: Tensor,
        batch_invariant: bool,
        **sequences: Any,
    ) -> Tensor:
        """The convolution and the chunked rule on packed rows [1, T, ...], in place on both pools.

        `sequences` go to both calls: cu_seqlens, has_initial_state and any checkpoints.
        """
        sequences["read_slots"] = sequences["write_slots"] = slots
        y, _ = causal_conv1d(
            x,
            self.conv_weight,
            self.conv_bias,
            activation="silu",
            initial_state=self.conv_state,
            rolling_window=True,
            padding_slot=PADDING_SLOT,
            **sequences,
        )
        rule = self.rule_options(y, a, b)
        return self.chunked(**rule, out=out, batch_invariant=batch_invariant, **sequences)[0]
