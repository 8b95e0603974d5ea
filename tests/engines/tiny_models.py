"""Tiny random models, and their log-probabilities in Transformers."""

from pathlib import Path

import safetensors.torch
import torch
import transformers

VOCABULARY = 16  # so small that drafts are often right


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


def save_with_mtp(model, folder):
    """The MTP head drafts from the last token and hidden state, with the model's own last layer."""
    size, last = model.config.hidden_size, model.model.layers[-1]
    head = {f"layers.0.{name}": weight.clone() for name, weight in last.state_dict().items()}
    for norm in "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding":
        head[f"{norm}.weight"] = torch.zeros(size)
    head["fc.weight"] = torch.eye(size).repeat(1, 2)
    weights = model.state_dict() | {f"mtp.{name}": weight for name, weight in head.items()}
    safetensors.torch.save_file(weights, Path(folder, "model.safetensors"))
    model.config.update({"architectures": [type(model).__name__], "mtp_num_hidden_layers": 1})
    model.config.save_pretrained(folder)
    model.folder = str(folder)


def random_prompts(vocabulary, *lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocabulary, (n,), generator=generator).tolist() for n in lengths]


def expected_logprobs(model, prompt, new_tokens):
    """[new tokens, VOCABULARY]"""
    logits = model(torch.tensor([[*prompt, *new_tokens]])).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)
