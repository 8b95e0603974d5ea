"""vLLM's delta-rule layers, with everything between their projections on this library."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import (
    OlmoHybridGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.ops.ssu_dispatch import plan_replayssm_decode
from vllm.model_executor.warmup import qwen_triton_warmup
from vllm.platforms import current_platform
from vllm.ray import ray_env

from ..._ops.log import StateLog
from .mixer import CHECKPOINT_ALIGNMENT, Mixer
from .start_up import cannot_serve
from .vllm_core import Core, refuse_unsupported
from .vllm_kda import KDA_LAYERS
from .vllm_metadata import Backend


class Layer(Core, QwenGatedDeltaNetAttention):  # type: ignore[misc]
    def __init__(self, config: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        refuse_unsupported(config, vllm_config, {})
        super().__init__(config, vllm_config, *args, **kwargs)
        self._forward_method = self.forward_cuda  # the CPU's method bypasses _forward_core
        # With this flag, every step comes to _forward_core_fused_norm, with drafts or not. It needs
        # bfloat16 and Qwen3.5's order of channels. Before a quantised projection the norm stays
        # vLLM's, which quantises in the same kernel.
        self.enable_fused_gdn_spec_decode = (
            self.model_config.dtype == torch.bfloat16
            and not self.gqa_interleaved_layout
            and isinstance(self.out_proj.quant_method, UnquantizedLinearMethod)
        )
        if self.cache_config.enable_prefix_caching:
            self._checkpoint_alignment = CHECKPOINT_ALIGNMENT

    def get_attn_backend(self) -> Any:
        return Backend

    def _warmup_prefill_kernels(self, *_: Any) -> None:
        """Nothing is compiled or tuned."""

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        self._run(mixed_qkv, a, b, None, core_attn_out)

    def _forward_core_fused_norm(
        self, mixed_qkv: Tensor, b: Tensor, a: Tensor, output_gate: Tensor, core_attn_out: Tensor
    ) -> None:
        self._run(mixed_qkv, a, b, output_gate, core_attn_out)

    def _mixer(self) -> Mixer:
        tensors = self.A_log, self.dt_bias, *self._convolution(), *self._pools()
        return Mixer(*tensors, allow_neg_eigval=self.beta_scale == 2)

    def _norm(self) -> Any:
        return self.norm

    def _log(self, batch: Any, slots: Tensor) -> StateLog | None:
        """The first layer of a cache group moves the cursors, for all the group's layers.

        In an engine with drafts, only the last token of a prompt comes here, with an empty log.
        """
        if not self.use_replayssm or self.use_replayssm_trackers:
            return None
        if self._plans_replayssm_decode:
            plan_replayssm_decode(
                self._replayssm_ring_start,
                slots,
                batch.write_pos_d,
                batch.is_flush_d,
                buffer_len=self.replayssm_buffer_len,
                seq_lens=batch.replayssm_seq_lens_d,
                align_block_size=batch.replayssm_align_block_size,
            )
        updates, keys, gates = self.kv_cache[2:5]
        lengths, flush = batch.write_pos_d[: len(slots)], batch.is_flush_d[: len(slots)]
        return StateLog(keys, updates, gates, lengths, flush=flush)

    def _draft_log(self) -> StateLog | None:
        """vLLM's runner moves these cursors, and folds the log for the prefix cache."""
        if not self.use_replayssm:
            return None
        updates, keys, gates = self.kv_cache[2:5]
        return StateLog(
            keys,
            updates,
            gates,
            lengths=self._replayssm_prev_num_accepted,
            starts=self._replayssm_ring_start,
            window=self.replayssm_buffer_len,
            cursors_by_slot=True,
            summed_gates=True,
        )

    def _empty_logs(self, slots: Tensor) -> None:
        if self.use_replayssm and not self.use_replayssm_trackers and self._plans_replayssm_decode:
            self._replayssm_ring_start.index_fill_(0, slots.long(), 0)


class OlmoLayer(Layer, OlmoHybridGatedDeltaNetAttention):  # type: ignore[misc]
    get_attn_backend = OlmoHybridGatedDeltaNetAttention.get_attn_backend  # no batch invariance


LAYERS = {QwenGatedDeltaNetAttention: Layer, OlmoHybridGatedDeltaNetAttention: OlmoLayer}


@functools.cache
def _class_to_build(stock: type) -> type:
    """Raises for any other delta-rule layer, which would run vLLM's kernels unseen."""
    name = stock.__name__
    if issubclass(stock, Core) or stock in LAYERS:
        return stock
    if mixin := KDA_LAYERS.get(f"{stock.__module__}.{name}".removeprefix("vllm.")):
        return type(f"GatedDelta{name}", (mixin, stock), {"__module__": __name__})
    if issubclass(stock, GatedDeltaNetAttention):
        raise cannot_serve([f"the layer {name}"])
    return stock


def _skip_stock_warm_up() -> None:
    """vLLM would compile its own kernels for these layers. Only its norm may still run."""
    module = qwen_triton_warmup
    warm_norm = module._warm_gated_rms_norm_kernel
    for name in [name for name in vars(module) if name.startswith("_warm_")]:
        setattr(module, name, lambda *_: None)
    module._warm_gated_rms_norm_kernel = lambda device, layer, *sizes: (
        layer.fused_spec_decode or warm_norm(device, layer, *sizes)
    )


@functools.cache  # vLLM may load a plugin more than once
def install() -> None:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        raise cannot_serve([f"the platform {type(current_platform).__name__}"])
    for stock, ours in LAYERS.items():
        PluggableLayer.register_oot(ours, name=stock.__name__)
    # vLLM reads that registry in this method. The registry would need each other class in advance.
    new = PluggableLayer.__new__
    PluggableLayer.__new__ = staticmethod(lambda stock, *_, **__: new(_class_to_build(stock)))
    _skip_stock_warm_up()
    # Ray's data-parallel engines inherit only the variables that vLLM lists.
    ray_env.DEFAULT_EXTRA_ENV_VARS.update(("GDN_PLUGIN", "GDN_BACKEND"))
