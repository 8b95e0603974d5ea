"""vLLM's model for NVIDIA, with CUDA graphs and the prefix cache, against Transformers."""

import os

import pytest

if os.environ.get("GDN_ENGINE_DEVICE") != "cuda":
    pytest.skip("needs a GPU, and GDN_ENGINE_DEVICE=cuda", allow_module_level=True)

from tiny_models import VOCABULARY, qwen, random_prompts, save_with_mtp, slow_down
from vllm_harness import DRAFTS, MTP, errors, generate, layers_of, logprobs_of, start, tokens_of

LAYERS = 2
BLOCK = 128
DEFERRED = {"use_replayssm": True, "replayssm_buffer_len": 8}
FLOAT16 = {"dtype": "float16"}
# The largest error of a log-probability, by what rounds most.
FLOAT16_ERROR, BFLOAT16_ERROR, FP8_ERROR = 0.02, 0.15, 1.0
CASES = {
    "plain": ({}, BFLOAT16_ERROR),
    "growing_cache": ({"kv_cache_memory_bytes": None}, BFLOAT16_ERROR),
    "float16": (FLOAT16, FLOAT16_ERROR),
    "bfloat16_states": ({"mamba_ssm_cache_dtype": "bfloat16"}, BFLOAT16_ERROR),
    "float16_states": (FLOAT16 | {"mamba_ssm_cache_dtype": "float16"}, FLOAT16_ERROR),
    "deferred": (DEFERRED, BFLOAT16_ERROR),
    "deferred_float16": (DEFERRED | FLOAT16, FLOAT16_ERROR),
    "ngram": (FLOAT16 | {"speculative_config": DRAFTS}, FLOAT16_ERROR),
    "ngram_deferred": (DEFERRED | FLOAT16 | {"speculative_config": DRAFTS}, FLOAT16_ERROR),
    "mtp": ({"speculative_config": MTP}, BFLOAT16_ERROR),
    "mtp_deferred": (DEFERRED | {"speculative_config": MTP}, BFLOAT16_ERROR),
    "fp8": ({"quantization": "fp8_per_tensor"}, FP8_ERROR),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has the released models' head size, which the quickest kernels are for."""
    model = qwen(
        LAYERS,
        hidden_size=256,
        intermediate_size=256,
        num_attention_heads=16,
        num_key_value_heads=16,
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        initializer_range=0.05,
    )
    slow_down(model)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    save_with_mtp(model, tmp_path_factory.mktemp("model"))
    return model


def engine(model, **options):
    defaults = {
        "dtype": "bfloat16",
        "mamba_ssm_cache_dtype": "float32",
        "block_size": BLOCK,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": 512 << 20,
        "gpu_memory_utilization": 0.05,
        "max_logprobs": VOCABULARY,  # a growing cache is sized by asking for so many
        "disable_log_stats": False,
    }
    return start(model, **defaults | options)


def accepted_drafts(llm):
    name = "vllm:spec_decode_num_accepted_tokens"
    return sum(metric.value for metric in llm.get_metrics() if metric.name == name)


@pytest.mark.parametrize(("options", "allowed"), CASES.values(), ids=CASES)
def test_log_probabilities(model, options, allowed):
    *prompts, tail = random_prompts(VOCABULARY, 1, 150, 400, 7, 2 * BLOCK - 20, 2 * BLOCK + 1, 9)
    with engine(model, **options) as llm:
        assert len(layers_of(llm)) == LAYERS * int(os.environ["GDN_PLUGIN"])
        first = generate(llm, prompts, new_tokens=48)
        # The fifth continues from a state that decoding left in the cache.
        second = generate(llm, [tokens_of(result) + tail for result in first], new_tokens=24)
        accepted = accepted_drafts(llm)
    found = errors(model, first + second)
    cached = [result.num_cached_tokens for result in second]
    print(f"error {found.max():.2g}, mean {found.mean():.2g}, {cached=}, {accepted=}")
    assert found.max() < allowed
    assert max(cached) >= 2 * BLOCK
    assert bool(accepted) == ("speculative_config" in options)


def test_batch_invariance(model, monkeypatch):
    """This is last, since vLLM replaces some of PyTorch's kernels for good."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # With 257 tokens, one more than a block and a step, vLLM's scheduler never ends the prompt.
    prompts = random_prompts(VOCABULARY, 1, 150, 400, 7, 65, 258, 30)
    # FlashAttention 3 gives a decode other bits beside a prompt.
    with engine(model, attention_backend="TRITON_ATTN") as llm:
        alone = [generate(llm, [prompt], new_tokens=16)[0] for prompt in prompts]
        cached = generate(llm, prompts, new_tokens=16)
        llm.reset_prefix_cache()
        together = generate(llm, prompts[::-1], new_tokens=16)[::-1]
    found = errors(model, alone)
    print(f"error {found.max():.2g}, cached {[result.num_cached_tokens for result in cached]}")
    assert found.max() < BFLOAT16_ERROR
    for others in together, cached:
        same = [logprobs_of(a).equal(logprobs_of(b)) for a, b in zip(alone, others, strict=True)]
        assert same == [True] * len(prompts)
