"""A vLLM that serves a tiny model, and its errors against Transformers."""

import contextlib
import gc

import torch
from tiny_models import VOCABULARY, expected_logprobs
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 2,
}
MTP = {"method": "mtp", "num_speculative_tokens": 3}


@contextlib.contextmanager
def start(model, **options):
    defaults = {
        "skip_tokenizer_init": True,
        "max_model_len": 512,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 256,
    }
    with contextlib.ExitStack() as stack:
        stack.callback(gc.collect)
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(model.folder, **defaults | options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def layers_of(llm):
    """Those that run on the plugin."""
    modules = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return [each for each in modules if type(each).__module__.startswith("gated_delta.")]


def generate(llm, prompts, new_tokens):
    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, logprobs=VOCABULARY, ignore_eos=True, detokenize=False
    )
    return llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)


def tokens_of(result):
    return [*result.prompt_token_ids, *result.outputs[0].token_ids]


def logprobs_of(result):
    """[new tokens, VOCABULARY]"""
    rows = result.outputs[0].logprobs
    return torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in rows])


def errors(model, results):
    """Of every log-probability of every generated token: [new tokens, VOCABULARY]."""
    expected = [
        expected_logprobs(model, result.prompt_token_ids, result.outputs[0].token_ids)
        for result in results
    ]
    return (torch.cat([logprobs_of(result) for result in results]) - torch.cat(expected)).abs()
