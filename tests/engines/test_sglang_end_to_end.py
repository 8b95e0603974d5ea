"""SGLang's scheduler and Qwen3.5 with the plugin, against Transformers' log-probabilities."""

import concurrent.futures
import functools
import multiprocessing
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.plugins import load_plugins
from tiny_models import expected_logprobs, qwen, random_prompts, save_with_mtp, slow_down

load_plugins()

import sglang_on_cpu  # noqa: E402

FLOAT32_ERROR = 5e-5
GPU_CACHE = {"mamba_radix_cache_strategy": "extra_buffer"}
MTP = {
    "speculative_algorithm": "NEXTN",
    "speculative_num_steps": 2,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 3,
    "attention_backend": "triton",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = qwen(
        2,
        full_attention_interval=3,
        num_attention_heads=1,
        num_key_value_heads=1,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
    )
    slow_down(model)
    # It mostly writes two tokens, so that even a few drafts include right ones.
    model.lm_head.weight[1] = -model.lm_head.weight[0]
    model.lm_head.weight[2:] *= 0.1
    save_with_mtp(model, tmp_path_factory.mktemp("model"))
    return model


def serve(folder, store, rounds, new_tokens, options):
    scheduler = sglang_on_cpu.start(folder, store, **options)
    results = []
    for prompts in rounds:
        requests = sglang_on_cpu.generate(scheduler, prompts, new_tokens)
        results += [
            SimpleNamespace(
                tokens=(list(request.origin_input_ids), list(request.output_ids)[:new_tokens]),
                logprobs=request.logprob.output_token_ids_logprobs_val[:new_tokens],
                cached=request.cached_tokens,
                verifications=request.spec_verify_ct,
            )
            for request in requests
        ]
    return results


def check(model, folder, *rounds, new_tokens=6, **options):
    fork = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(1, fork) as child:
        job = child.submit(serve, model.folder, folder / "store", rounds, new_tokens, options)
        results = job.result()
    for result in results:
        expected = expected_logprobs(model, *result.tokens)
        assert (torch.tensor(result.logprobs) - expected).abs().max() < FLOAT32_ERROR
    return results


@pytest.fixture
def served(model, tmp_path):
    return functools.partial(check, model, tmp_path)


def test_chunked_prefill_and_cache_hits(served):
    one, medium, long, tail = random_prompts(2, 1, 150, 300, 7)
    rounds = [one, medium, long, tail], [medium[:140] + tail, long + tail]
    results = served(*rounds, **GPU_CACHE)
    assert min(result.cached for result in results[-2:]) >= 128


def test_deferred_writes(served):
    served(random_prompts(2, 1, 70), enable_linear_replayssm=True, linear_replayssm_cache_len=4)


@pytest.mark.parametrize(
    "options",
    [{"records": True}, {}, {"enable_linear_replayssm_spec": True}],
    ids=["records", "states", "deferred writes"],
)
def test_mtp_drafts(served, options):
    results = served(random_prompts(2, 1, 9), new_tokens=8, **GPU_CACHE, **MTP, **options)
    # Three steps would mean that every draft was accepted, and seven that none was.
    assert all(3 < result.verifications < 7 for result in results)
