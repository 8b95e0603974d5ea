"""vLLM's description of a step, less the tables that only its own kernels read.

With a small model the host sets the pace of decoding, so each of those tables costs tokens.
"""

from typing import Any

from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGDNAttentionBackend
from vllm.model_executor.layers.mamba.ops.ssu_dispatch import get_replayssm_align_block_size
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata, GDNAttentionMetadataBuilder


class Builder(GDNAttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, spec: Any, layer_names: Any, vllm_config: Any, device: Any) -> None:
        super().__init__(spec, layer_names, vllm_config, device)
        self.plan_flashinfer_checkpoints = False
        if device.type == "cuda":  # vLLM gives these two shortcuts only to its own class
            self.supports_update_block_table = True
            self.mamba_aligned_state_indices = None

    def _build_chunk_metadata(self, *_: Any) -> tuple[None, None]:
        return None, None

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any
    ) -> Any:
        step, cache = common_attn_metadata, self.vllm_config.cache_config
        count, table = step.num_reqs, step.block_table_tensor
        if cache.enable_prefix_caching:
            table = getattr(self, "mamba_aligned_state_indices", None)
        if (
            self.use_spec_decode
            or table is None
            or step.max_query_len != 1
            or step.is_prefilling is None
            or step.is_prefilling.numpy().any()
        ):
            return super().build(common_prefix_len, step, *args, **kwargs)

        # Decodes need only their slots, which a graph reads from a buffer of its own.
        slots = table[:count, 0]
        if self._stage_decode(0, count, 0):
            slots = self.non_spec_state_indices_tensor[:count].copy_(slots)
        batch = GDNAttentionMetadata(
            num_prefills=0,
            num_prefill_tokens=0,
            num_decodes=count,
            num_decode_tokens=step.num_actual_tokens,
            num_spec_decodes=0,
            num_spec_decode_tokens=0,
            num_actual_tokens=step.num_actual_tokens,
            non_spec_state_indices_tensor=slots,
        )
        if self.use_replayssm:
            batch.write_pos_d = self.decode_write_pos_d[:count]
            batch.is_flush_d = self.decode_is_flush_d[:count]
            if cache.enable_prefix_caching:
                batch.replayssm_seq_lens_d = step.seq_lens[:count]
                batch.replayssm_align_block_size = get_replayssm_align_block_size(
                    cache, self.kv_cache_spec.block_size
                )
        return batch


class Backend(QwenGDNAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_builder_cls() -> type:
        return Builder
