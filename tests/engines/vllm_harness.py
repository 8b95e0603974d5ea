"""Tiny random models, a vLLM that serves them, and its errors against Transformers."""

import contextlib
import gc

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

VOCABULARY = 16  # so small that drafts are often right
DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 2,
}


def tiny(layers):
    """The sizes of a model with this many delta-rule layers, and then one of attention."""
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": layers + 1,
        "layer_types": ["linear_attention"] * layers + ["full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
    }


def qwen(layers, **sizes):
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(**tiny(layers) | sizes)
    config.rope_parameters |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    return transformers.Qwen3_5ForCausalLM(config).eval().requires_grad_(False)


def slow_down(model):
    """Makes the gates decay slowly and the convolution matter, so that a wrong state shows."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5, -4)
        elif name.endswith("conv1d.weight"):
            parameter.normal_(0, 0.5)
        elif name.endswith(("linear_attn.norm.weight", "o_norm.weight")):
            parameter.uniform_(0.5, 1.5)


@contextlib.contextmanager
def start(model, **options):
    defaults = {
        "skip_tokenizer_init": True,
        "max_model_len": 512,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 256,
    }
    try:
        llm = LLM(model.folder, **defaults | options)
        yield llm
        llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()
        gc.collect()


def layers_of(llm):
    """Those that run on the plugin."""
    modules = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return [each for each in modules if type(each).__module__.startswith("gated_delta.")]


def random_prompts(vocabulary, *lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocabulary, (n,), generator=generator).tolist() for n in lengths]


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
    expected = []
    for result in results:
        logits = model(torch.tensor([tokens_of(result)])).logits
        expected.append(logits[0, len(result.prompt_token_ids) - 1 : -1].log_softmax(-1))
    return (torch.cat([logprobs_of(result) for result in results]) - torch.cat(expected)).abs()
