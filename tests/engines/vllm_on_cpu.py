"""A plugin that lets vLLM's CUDA wheel run on a CPU, with its missing native ops in PyTorch."""

import functools

import torch
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker import mamba_utils


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are [blocks, heads, block size, head size]; a negative slot is padding."""
    (tokens,) = torch.where(slots >= 0)
    block_size = key_cache.shape[2]
    for cache, new in (key_cache, key), (value_cache, value):
        cache[slots[tokens] // block_size, :, slots[tokens] % block_size] = new[tokens]


def attention(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    block_size = key_cache.shape[2]
    for n, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[n : n + 2].tolist())
        positions = torch.arange(length)
        blocks = block_table[n, positions // block_size]
        k, v = (cache[blocks, :, positions % block_size] for cache in (key_cache, value_cache))
        visible = positions <= positions[length - len(query[rows]) :, None]
        heads_first = (tensor.transpose(0, 1) for tensor in (query[rows], k, v))
        output[rows] = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


@functools.cache  # which also keeps the library alive
def install():
    cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    cpu_attn.ops.cpu_attn_reshape_and_cache = write_cache
    cpu_attn.ops.cpu_attention_with_kv_cache = attention
    mamba_utils._TEMPORAL_TILES = 1  # Triton's interpreter is slow to start each program
    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    return library


class Probe:
    """Methods that a test can call in a worker's process."""

    def pool_shapes(self):
        """Of a slot, in the first layer that runs on the plugin."""
        modules = self.vllm_config.compilation_config.static_forward_context.values()
        layer = next(each for each in modules if type(each).__module__.startswith("gated_delta."))
        return [tuple(pool.shape[1:]) for pool in layer.kv_cache]
