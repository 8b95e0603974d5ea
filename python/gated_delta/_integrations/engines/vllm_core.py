"""How one step of vLLM's scheduler runs on a Mixer, in any of its delta-rule layers."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from ..._ops.log import StateLog
from ..._ops.norm import gated_rms_norm
from .mixer import Mixer
from .start_up import refuse, summary

logger = init_logger("vllm.gated_delta")  # vLLM prints only the loggers under its own


def refuse_unsupported(config: Any, vllm_config: Any, others: dict[str, object]) -> None:
    """`others` are the layer's own refusals."""
    refuse(
        {
            "--enable-mamba-cache-stochastic-rounding": (
                vllm_config.mamba_config.enable_stochastic_rounding
            ),
            "--monokernel": vllm_config.kernel_config.monokernel,
            f"hidden_act {config.hidden_act}": config.hidden_act not in ("silu", "swish"),
            **others,
        }
    )


class Core(MambaBase):  # type: ignore[misc]
    """Goes in front of a stock layer.

    Its rows are tokens: x is [T, D], a is [T, HV] or [T, HV, K], b is [T, HV], and z and out are
    [T, HV, V].
    """

    def _mixer(self) -> Mixer:
        raise NotImplementedError

    def _norm(self) -> Any:
        raise NotImplementedError

    def _log(self, batch: Any, slots: Tensor) -> StateLog | None:
        """Where the decodes in these slots defer their writes."""
        return None

    def _draft_log(self) -> StateLog | None:
        """Where drafts defer their writes."""
        return None

    def _empty_logs(self, slots: Tensor) -> None:
        """Called after prompts have written these slots."""

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        modules = self.vllm_config.compilation_config.static_forward_context.values()
        layers = sum(isinstance(module, Core) for module in modules)
        logger.info_once(summary(layers, self._mixer(), self.model_config.dtype))

    def _convolution(self) -> tuple[Tensor, Tensor | None]:
        """The weight [D, W] and the bias."""
        return self.conv1d.weight[:, 0], self.conv1d.bias

    def _pools(self) -> tuple[Tensor, Tensor]:
        conv_state, state = self.kv_cache[:2]
        return conv_state if is_conv_state_dim_first() else conv_state.mT, state

    def _run(self, x: Tensor, a: Tensor, b: Tensor, z: Tensor | None, out: Tensor) -> None:
        """Fills `out` with the rule's output, or with the norm's if there is a gate z."""
        by_layer = get_forward_context().attn_metadata
        batch = by_layer.get(self.prefix) if isinstance(by_layer, dict) else None
        if batch is None:  # the run that measures memory
            return
        mixer = self._mixer()
        if not batch.num_spec_decodes:
            # The decodes come first. A graph pads both counts, and gives those rows slot 0.
            decodes = min(batch.num_decodes, batch.num_decode_tokens)
            if decodes:
                slots = batch.non_spec_state_indices_tensor[:decodes]
                log = self._log(batch, slots)
                self._step(mixer, (slice(decodes), None), x, a, b, z, out, slots=slots, log=log)
            if batch.num_prefills:
                rows = slice(decodes, batch.num_actual_tokens)
                prompts = _prompts(batch)
                mixer.prefill(
                    x[None, rows], a[None, rows], b[None, rows], out[None, rows], **prompts
                )
                self._normalise(rows, z, out)
                self._empty_logs(prompts["slots"])
        elif not batch.num_prefills:
            rows = slice(batch.num_actual_tokens)
            self._step(mixer, (None, rows), x, a, b, z, out, **self._drafts(batch))
        else:
            # Drafts and prompts alternate, and vLLM's offsets are those of the gathered rows.
            index = batch.spec_token_indx
            o = mixer.step(*_gather(index, x, a, b), **self._drafts(batch))
            out.index_copy_(0, index, o[0])
            index = batch.non_spec_token_indx
            o = mixer.prefill(*_gather(index, x, a, b), out=None, **_prompts(batch))
            out.index_copy_(0, index, o[0])
            self._normalise(slice(batch.num_actual_tokens), z, out)

    def _drafts(self, batch: Any) -> dict[str, Any]:
        count, log = batch.num_spec_decodes, self._draft_log()  # a graph's tables are longer
        slots = batch.spec_state_indices_tensor
        return {
            "slots": slots[:count] if log is None else slots[:count, 0],
            "log": log,
            "cu_seqlens": batch.spec_query_start_loc[: count + 1],
            "num_accepted_tokens": batch.num_accepted_tokens[:count],
        }

    def _step(
        self,
        mixer: Mixer,
        rows: tuple[slice | None, slice | None],
        x: Tensor,
        a: Tensor,
        b: Tensor,
        z: Tensor | None,
        out: Tensor,
        **options: Any,
    ) -> None:
        """`rows` views each tensor as [N, 1, ...] for decodes, or as [1, T, ...] for drafts."""
        if z is not None:
            norm = self._norm()
            options.update(
                z=z[rows], norm_weight=norm.weight, eps=norm.eps, norm_activation=norm.activation
            )
        mixer.step(x[rows], a[rows], b[rows], out=out[rows], **options)

    def _normalise(self, rows: slice, z: Tensor | None, out: Tensor) -> None:
        if z is not None:
            norm, o = self._norm(), out[rows]
            gated_rms_norm(o, z[rows], norm.weight, eps=norm.eps, activation=norm.activation, out=o)


def _gather(index: Tensor, x: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, a, b = (torch.index_select(tensor, 0, index)[None] for tensor in (x, a, b))
    return x, a, b


def _prompts(batch: Any) -> dict[str, Any]:
    offsets = batch.prefill_query_start_loc
    count = len(offsets) - 1  # on a GPU, the slots may be a column of the whole block table
    options = {
        "slots": batch.prefill_state_indices[:count],
        "cu_seqlens": offsets,
        "has_initial_state": batch.prefill_has_initial_state[:count],
        "batch_invariant": envs.VLLM_BATCH_INVARIANT,
    }
    if batch.checkpoint is not None:  # which has rows for the decodes too
        options["checkpoint_offsets"] = batch.checkpoint.checkpoint_offsets[-count:]
        options["checkpoint_slots"] = batch.checkpoint.state_indices[-count:]
    return options
