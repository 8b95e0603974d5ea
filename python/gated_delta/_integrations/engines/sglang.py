"""SGLang's two delta-rule attention back ends, on this library. The gated norm stays SGLang's."""

from typing import Any

import torch
from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update
from sglang.srt.environ import envs
from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.attention.linear.utils import LinearAttnBackends, LinearAttnKernelBackend
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_memory, get_schedule, mamba_cache_chunk_size
from sglang.srt.utils import is_cpu, is_hip, is_npu, is_xpu
from sglang.srt.utils.log_utils import rank0_log
from torch import Tensor

from ..._ops.log import StateLog
from .mixer import CHECKPOINT_ALIGNMENT, Mixer
from .start_up import refuse, summary


def _refuse_unsupported(others: dict[str, object]) -> None:
    """`others` are the back end's own refusals."""
    options, memory = get_exec(), get_memory()
    refuse(
        {
            "--enable-mamba-cache-stochastic-rounding": (
                options.mamba.enable_mamba_cache_stochastic_rounding
            ),
            # A decode would take the prefill's kernels only when a prompt is beside it.
            "--enable-deterministic-inference with --enable-mixed-chunk": (
                options.deterministic.enable_deterministic_inference
                and get_schedule().enable_mixed_chunk
            ),
            "--enable-mis": options.features.enable_mis,
            "--enable-nvidia-megakernel": options.kernel.enable_nvidia_megakernel,
            "--enable-torch-compile": options.graph.enable_torch_compile,
            "--enable-two-batch-overlap": options.overlap.enable_two_batch_overlap,
            "data-parallel attention": is_dp_attention_enabled(),
            "--enable-unified-memory": memory.enable_unified_memory,
            "full CUDA graphs for prefill": (
                options.graph.cuda_graph_config.prefill.backend == "full"
            ),
            "SGLANG_ENABLE_PP_SPEC": envs.SGLANG_ENABLE_PP_SPEC.get(),
            f"a cache chunk that is no multiple of {CHECKPOINT_ALIGNMENT} tokens": (
                mamba_cache_chunk_size() % CHECKPOINT_ALIGNMENT
            ),
            **others,
        }
    )


class Core(MambaAttnBackendBase):  # type: ignore[misc]
    """Goes in front of a stock back end.

    Its rows are tokens: x is [T, D], a is [T, HV] or [T, HV, K], b is [T, HV], and results are
    [1, T, HV, V].
    """

    def _refusals(self, runner: Any, layers: list[Any]) -> dict[str, object]:
        raise NotImplementedError

    def _mixer(self, layer: Any) -> Mixer:
        raise NotImplementedError

    def __init__(self, model_runner: Any) -> None:
        modules = model_runner.model.modules()
        layers = [module for module in modules if isinstance(module, RadixLinearAttention)]
        _refuse_unsupported(self._refusals(model_runner, layers))
        super().__init__(model_runner)
        self._prompts: dict[str, Any] = {}
        if not layers:  # a draft model
            return
        rank0_log(summary(len(layers), self._mixer(layers[0]), model_runner.dtype))
        # Request n of a batch verifies its drafts in row rows[n] of the scratch buffers.
        rows = self.verify_intermediate_state_indices
        self._no_records = torch.zeros_like(rows)
        states = getattr(self.state_layer_cache(layers[0].layer_id), "intermediate_ssm", None)
        if states is not None:  # [rows, steps, HV, V, K]
            steps = states.shape[1]
            self._draft_slots = steps * rows[:, None] + torch.arange(steps, device=rows.device)

    def _create_kernel_dispatcher(self, backends: Any) -> Any:
        """Only its convolution of drafts runs. Triton's needs no warm-up and no checkpoint plan."""
        triton = LinearAttnKernelBackend.TRITON
        return super()._create_kernel_dispatcher(LinearAttnBackends(triton, triton, triton))

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        mode, batch = forward_batch.logical_forward_mode, self.forward_metadata
        self._prompts = {}
        if mode.is_decode_or_idle() or mode.is_target_verify() or batch.query_start_loc is None:
            return
        self._prompts = {
            "slots": batch.mamba_cache_indices,
            "cu_seqlens": batch.query_start_loc,
            "has_initial_state": forward_batch.extend_prefix_lens > 0,
            "batch_invariant": get_exec().deterministic.enable_deterministic_inference,
        }
        if batch.has_mamba_track_mask:  # both checkpoints go straight to the prefix cache's slots
            offsets = forward_batch.mamba_track_aligned_lens() * forward_batch.mamba_track_mask
            self._prompts["checkpoint_offsets"] = offsets
            self._prompts["checkpoint_slots"] = batch.mamba_track_indices

    def _decode(
        self, layer: Any, forward_batch: Any, x: Tensor, a: Tensor, b: Tensor, log: StateLog | None
    ) -> Tensor:
        slots = self.forward_metadata.mamba_cache_indices
        o = self._mixer(layer).step(x[:, None], a[:, None], b[:, None], slots=slots, log=log)
        cache = self.state_layer_cache(layer.layer_id)
        self._track_mamba_state_decode(
            forward_batch, cache.conv[0], cache.temporal, slots, layer.layer_id
        )
        return o.transpose(0, 1)

    def _convolve_drafts(self, update: Any, mixer: Mixer, x: Tensor, windows: Tensor) -> Any:
        """By SGLang's `update`, which also works out a tree's parents, and writes the windows."""
        batch, count = self.forward_metadata, len(x)
        return update(
            x.mT,
            mixer.conv_state,
            mixer.conv_weight,
            mixer.conv_bias,
            "silu",
            conv_state_indices=batch.mamba_cache_indices[:count],
            intermediate_conv_window=windows,
            intermediate_state_indices=self.verify_intermediate_state_indices[:count],
            retrieve_next_token=batch.retrieve_next_token,
            retrieve_next_sibling=batch.retrieve_next_sibling,
            retrieve_parent_token=batch.retrieve_parent_token,
        ).mT

    def _verify_into(self, states: Tensor, mixer: Mixer, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """The rule on convolved drafts [N, steps, ...], with a state for each draft."""
        batch, count = self.forward_metadata, len(y)
        parents = batch.retrieve_parent_token
        return mixer.recurrent(
            **mixer.rule_options(y, a, b) | {"padding_slot": -1},  # slot 0 of `states` is in use
            read_slots=batch.mamba_cache_indices[:count],
            parents=None if parents is None else parents[:count],
            checkpoint_state=states.flatten(0, 1),
            checkpoint_slots=self._draft_slots[:count],
        )[0]


class Backend(Core, GDNAttnBackend):  # type: ignore[misc]
    def _refusals(self, runner: Any, layers: list[Any]) -> dict[str, object]:
        return {
            "SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND": (
                envs.SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND.get()
            ),
            "gdn_round_beta_to_input_dtype": getattr(
                runner.model_config.hf_config, "gdn_round_beta_to_input_dtype", False
            ),
            "a convolution without SiLU": any(
                layer.activation not in ("silu", "swish") for layer in layers
            ),
        }

    def _init_prefill_conv_block_table(self, forward_batch: Any) -> None:
        """Only SGLang's own convolution reads that table."""

    def _mixer(self, layer: Any) -> Mixer:
        cache = self.state_layer_cache(layer.layer_id)
        weights = layer.A_log, layer.dt_bias, layer.conv_weights, layer.bias
        return Mixer(*weights, cache.conv[0], cache.temporal)

    def _log(self, layer: Any) -> StateLog | None:
        """With --enable-linear-replayssm. SGLang moves the cursors."""
        batch = self.forward_metadata
        if batch.replayssm_write_pos is None:
            return None
        cache = self.state_layer_cache(layer.layer_id)
        records = cache.replayssm_k, cache.replayssm_d, cache.replayssm_g
        return StateLog(*records, batch.replayssm_write_pos, flush=batch.replayssm_force_flush)

    def _draft_log(self, cache: Any, count: int) -> StateLog | None:
        """Where a chain's records go. SGLang folds them before they could fill the log."""
        pool = self.state_pool
        if pool.replayssm_cache_base is not None:  # --enable-linear-replayssm-spec
            return StateLog(
                cache.replayssm_k,
                cache.replayssm_d,
                cache.replayssm_g,
                lengths=pool.replayssm_spec_write_pos,
                starts=pool.replayssm_cache_base,
                slots=self.forward_metadata.request_units[:count],
                window=cache.replayssm_g.shape[2],
                cursors_by_slot=True,
            )
        if cache.intermediate_ssm_u is None:
            return None
        # [rows, steps, HV, ...] is a log that starts empty.
        buffers = cache.intermediate_ssm_k, cache.intermediate_ssm_u, cache.intermediate_ssm_g
        keys, updates, gates = (buffer.transpose(1, 2) for buffer in buffers)
        lengths, rows = self._no_records[:count], self.verify_intermediate_state_indices[:count]
        return StateLog(keys, updates, gates, lengths, slots=rows, window=gates.shape[2])

    def forward_decode(
        self,
        layer: Any,
        forward_batch: Any,
        mixed_qkv: Tensor | tuple[Tensor, Tensor],
        a: Tensor,
        b: Tensor,
        **_: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Qwen3.5 passes its two whole projections as mixed_qkv, and gets the gate z back."""
        if not isinstance(mixed_qkv, tuple):
            return self._decode(layer, forward_batch, mixed_qkv, a, b, self._log(layer))
        qkvz, ba = mixed_qkv
        x, z = qkvz.split_with_sizes((len(layer.conv_weights), layer.v_dim), -1)
        b, a = ba.chunk(2, -1)
        o = self._decode(layer, forward_batch, x, a, b, self._log(layer))
        return o, z.unflatten(-1, o.shape[2:])

    def forward_extend(
        self,
        layer: Any,
        forward_batch: Any,
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        linear_attn_output: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        if forward_batch.forward_mode.is_target_verify():
            by_request = (-1, forward_batch.spec_info.draft_token_num)
            x, a, b = (rows.unflatten(0, by_request) for rows in (mixed_qkv, a, b))
            return self._verify(layer, x, a, b).flatten(0, 1)[None]
        return self._mixer(layer).prefill(
            mixed_qkv[None], a[None], b[None], linear_attn_output, **self._prompts
        )

    def _verify(self, layer: Any, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """On drafts [N, steps, ...]. It writes only the scratch buffers, which SGLang commits."""
        mixer, cache, count = self._mixer(layer), self.state_layer_cache(layer.layer_id), len(x)
        update = self.kernel_dispatcher.verify_conv_update
        y = self._convolve_drafts(update, mixer, x, cache.intermediate_conv_window[0])
        log = self._draft_log(cache, count)
        if log is None:
            return self._verify_into(cache.intermediate_ssm, mixer, y, a, b)
        slots = self.forward_metadata.mamba_cache_indices[:count]
        no_convolution = {"conv_weight": None, "conv_bias": None, "conv_state": None}
        return mixer.step(y, a, b, slots=slots, log=log, **no_convolution)


class KdaBackend(Core, KDAAttnBackend):  # type: ignore[misc]
    """Models pass a and b in several shapes. The convolution's buffers have channels last."""

    def _refusals(self, runner: Any, layers: list[Any]) -> dict[str, object]:
        ragged, mamba = envs.SGLANG_RAGGED_VERIFY_MODE.get(), get_exec().mamba
        return {
            "--enable-linear-replayssm with Kimi Delta Attention": mamba.enable_linear_replayssm,
            "--enable-linear-replayssm-spec with Kimi Delta Attention": (
                mamba.enable_linear_replayssm_spec
            ),
            f"SGLANG_RAGGED_VERIFY_MODE={ragged} with Kimi Delta Attention": ragged != "static",
            "a draft model with Kimi Delta Attention": runner.is_draft_worker and layers,
        }

    @staticmethod
    def _can_fuse_accept_state(verify_backend: Any) -> bool:
        """Otherwise SGLang would not commit accepted drafts to the pool."""
        return False

    def supports_prefill_graph_extend(self) -> bool:
        """Otherwise a graph would hold the offsets and slots of the batch that it captured."""
        return False

    def _mixer(self, layer: Any) -> Mixer:
        cache = self.state_layer_cache(layer.layer_id)
        gate = layer.A_log.view(-1), layer.dt_bias.view(-1, layer.head_k_dim)
        pools = cache.conv[0].mT, cache.temporal
        return Mixer(*gate, layer.conv_weights, layer.bias, *pools, layer.lower_bound)

    def forward_decode(
        self, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **_: Any
    ) -> Tensor:
        return self._decode(layer, forward_batch, mixed_qkv, *_by_token(layer, a, b), None)

    def forward_extend(
        self,
        layer: Any,
        forward_batch: Any,
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        linear_attn_output: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        mixer, (a, b) = self._mixer(layer), _by_token(layer, a, b)
        if not forward_batch.forward_mode.is_target_verify():
            rows = mixed_qkv[None], a[None], b[None]
            return mixer.prefill(*rows, linear_attn_output, **self._prompts)
        # A layer of experts may have padded the tokens to a number that is no whole request.
        count = len(self.forward_metadata.query_start_loc) - 1
        steps = forward_batch.spec_info.draft_token_num
        x, a, b = (rows[: count * steps].unflatten(0, (count, steps)) for rows in (mixed_qkv, a, b))
        cache = self.state_layer_cache(layer.layer_id)
        windows = cache.intermediate_conv_window[0].mT
        y = self._convolve_drafts(causal_conv1d_update, mixer, x, windows)
        o = self._verify_into(cache.intermediate_ssm, mixer, y, a, b).flatten(0, 1)[None]
        padding = len(mixed_qkv) - count * steps
        return torch.nn.functional.pad(o, (0, 0, 0, 0, 0, padding)) if padding else o


def _by_token(layer: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.reshape(-1, layer.num_v_heads, layer.head_k_dim), b.reshape(-1, layer.num_v_heads)


def install() -> None:
    refuse({"SGLang's CPU engine": is_cpu(), "ROCm": is_hip(), "NPUs": is_npu(), "XPUs": is_xpu()})
    # Both classes are imported above, so that SGLang cannot fail to find them and only log it.
    gdn, kda = (f"{cls.__module__}.{cls.__name__}" for cls in (GDNAttnBackend, KDAAttnBackend))
    HookRegistry.register(gdn, Backend, HookType.REPLACE)
    HookRegistry.register(kda, KdaBackend, HookType.REPLACE)
