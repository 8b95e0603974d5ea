"""vLLM end to end with the plugin, against Transformers' log-probabilities."""

import collections
import functools
import itertools
import types
import unittest.mock

import kda_in_qwen
import pytest
import torch
import transformers
from tiny_models import VOCABULARY, qwen, random_prompts, save_with_mtp, slow_down, tiny
from vllm import ModelRegistry
from vllm.config import CacheConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import (
    OlmoHybridGatedDeltaNetAttention,
)
from vllm.model_executor.models.olmo_hybrid import OlmoHybridForCausalLM
from vllm.model_executor.models.qwen3_5 import Qwen3_5ForCausalLM
from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM
from vllm.model_executor.warmup.qwen_triton_warmup import qwen_triton_warmup
from vllm.models.qwen3_5 import Qwen3_5MTP
from vllm.plugins import load_general_plugins
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm_harness import DRAFTS, MTP, errors, generate, layers_of, start

from gated_delta._integrations.engines import mixer, vllm_core, vllm_kda
from gated_delta._integrations.engines import vllm as plugin
from gated_delta._integrations.engines.vllm_core import Core

HEADS = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
FLOAT32_ERROR = 5e-5
BFLOAT16_ERROR = 0.1

# Given the class, vLLM starts no second interpreter to inspect it.
for architecture in Qwen3_5ForCausalLM, Qwen3_5MTP, Qwen3NextForCausalLM, OlmoHybridForCausalLM:
    ModelRegistry.register_model(architecture.__name__, architecture)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = qwen(2, **HEADS)
    slow_down(model)
    model.prompt_vocabulary = VOCABULARY
    save_with_mtp(model, tmp_path_factory.mktemp("model"))
    return model


@pytest.fixture
def kda_model(tmp_path, monkeypatch):
    model = qwen(len(kda_in_qwen.LAYERS), **kda_in_qwen.SHAPE)
    # It reads two tokens and mostly writes them, so that even a few drafts include right ones.
    model.prompt_vocabulary = 2
    model.lm_head.weight[1] = -model.lm_head.weight[0]
    model.lm_head.weight[2:] *= 0.1
    model.folder = str(tmp_path)
    model.save_pretrained(model.folder)
    twins = [
        kda_in_qwen.transformers_layer(n, model.config.hidden_size) for n in kda_in_qwen.LAYERS
    ]
    for layer, twin in zip(model.model.layers, twins, strict=False):
        layer.linear_attn = twin
    monkeypatch.setattr(
        "vllm.model_executor.models.qwen3_5.QwenGatedDeltaNetAttention",
        functools.partial(kda_in_qwen.vllm_layer, twins),
    )
    return model


def engine(model, **options):
    defaults = {
        "dtype": "float32",
        "enforce_eager": True,
        "kv_cache_memory_bytes": 16 << 20,
        "compilation_config": {"custom_ops": ["none"]},
    }
    return start(model, **defaults | options)


def serve(llm, model, new_tokens=8):
    """The largest error of a log-probability, and the tokens that came from the prefix cache."""
    one, medium, long, short, tail = random_prompts(model.prompt_vocabulary, 1, 150, 300, 7, 9)
    results = generate(llm, [one, medium, long, short], new_tokens)
    results += generate(llm, [medium[:140] + tail, long + tail], new_tokens)
    error = errors(model, results).max().item()
    cached = [result.num_cached_tokens for result in results]
    print(f"error {error:.2g}, cached {cached}")
    return error, cached


@pytest.fixture
def steps(monkeypatch):
    """Counts the kinds of step that reach the plugin."""
    seen, run = collections.Counter(), Core._run

    def counted(layer, x, a, b, z, out):
        if by_layer := get_forward_context().attn_metadata:
            batch = by_layer[layer.prefix]
            parts = {
                "decodes": batch.num_decodes,
                "drafts": batch.num_spec_decodes,
                "prompts": batch.num_prefills,
            }
            seen["+".join(name for name, count in parts.items() if count)] += 1
            seen["checkpoint"] += batch.checkpoint is not None
            seen["our norm" if z is not None else "vLLM's norm"] += 1
            if batch.num_spec_decodes:
                seen["accepted drafts"] += int((batch.num_accepted_tokens - 1).sum())
        run(layer, x, a, b, z, out)
        if by_layer and batch.write_pos_d is not None:
            seen["appended"] += bool(batch.write_pos_d.any())
            seen["folded"] += bool(batch.is_flush_d.any())

    monkeypatch.setattr(Core, "_run", counted)
    return seen


def hand_over_the_norm(layer):
    """vLLM does so only in bfloat16, whose rounding would hide a small mistake."""

    def forward(hidden_states):
        out = hidden_states.new_empty(len(hidden_states), *layer.kv_cache[1].shape[1:3])
        qkvz, ba = layer.in_proj_qkvz(hidden_states)[0], layer.in_proj_ba(hidden_states)[0]
        layer._forward_core_fused_norm_packed(qkvz, ba, out)
        return layer.out_proj(out.flatten(1))[0]

    layer._forward_method = forward


def pad_as_a_graph_does(builder_class, monkeypatch, requests=2):
    """Two in three steps without prompts get empty requests and rows of NaN, in static buffers."""
    build, run = builder_class.build, Core._run
    padded_steps, turns = [], itertools.cycle([True, True, False])

    def padded(tensor, value, rows=requests):
        return torch.cat([tensor, tensor.new_full((rows, *tensor.shape[1:]), value)])

    def padded_build(builder, common_prefix_len, common_attn_metadata, **drafts):
        m = common_attn_metadata
        batch = build(builder, common_prefix_len, m, **drafts)
        if batch.num_prefills or not next(turns):
            return batch
        end = m.num_actual_tokens
        m = m.replace(
            num_reqs=m.num_reqs + requests,
            num_actual_tokens=end + requests * (builder.num_spec + 1),
            query_start_loc=padded(m.query_start_loc, end),
            query_start_loc_cpu=padded(m.query_start_loc_cpu, end),
            seq_lens=padded(m.seq_lens, 0),
            seq_lens_cpu_upper_bound=padded(m.seq_lens_cpu_upper_bound, 0),
            is_prefilling=padded(m.is_prefilling, False),
            block_table_tensor=padded(m.block_table_tensor, 0),
        )
        fills = {"num_accepted_tokens": 1, "num_decode_draft_tokens_cpu": -1}
        drafts = {
            name: padded(tensor, fills[name])
            for name, tensor in drafts.items()
            if tensor is not None
        }
        with monkeypatch.context() as patch:
            patch.setattr(builder, "use_full_cuda_graph", True)
            patch.setattr(builder, "decode_cudagraph_max_bs", 32)
            for name, buffer in list(vars(builder).items()):
                if isinstance(buffer, torch.Tensor):
                    patch.setattr(builder, name, buffer.new_zeros(33, *buffer.shape[1:]))
            return build(builder, common_prefix_len, m, **drafts)

    def padded_run(layer, *tensors):
        batch, out = get_forward_context().attn_metadata[layer.prefix], tensors[-1]
        rows = batch.num_actual_tokens - len(out)
        tensors = [None if each is None else padded(each, torch.nan, rows) for each in tensors]
        before = [pool[0].clone() for pool in layer.kv_cache[:5]]
        run(layer, *tensors)
        for pool, slot in zip(layer.kv_cache[:5], before, strict=True):
            torch.testing.assert_close(pool[0], slot, rtol=0, atol=0, equal_nan=True)
        out.copy_(tensors[-1][: len(out)])
        if rows:
            padded_steps.append(rows)

    monkeypatch.setattr(builder_class, "build", padded_build)
    monkeypatch.setattr(Core, "_run", padded_run)
    return padded_steps


def check_in_float32(llm, model, monkeypatch, new_tokens=8):
    if isinstance(first := layers_of(llm)[0], plugin.Layer):
        hand_over_the_norm(first)
    padded_steps = pad_as_a_graph_does(first.get_attn_backend().get_builder_cls(), monkeypatch)
    error, cached = serve(llm, model, new_tokens)
    assert error < FLOAT32_ERROR
    assert cached[-2:] == [128, 256]
    assert padded_steps


def test_chunked_prefill_mixed_batches_and_cache_hits(model, steps, monkeypatch):
    lines = []
    monkeypatch.setattr(vllm_core.logger, "info", lambda line, **_: lines.append(line))
    with engine(model) as llm:
        check_in_float32(llm, model, monkeypatch)
    assert set(+steps) >= {"prompts", "decodes+prompts", "decodes", "checkpoint"}
    assert set(+steps) >= {"our norm", "vLLM's norm"}
    assert lines == [
        "gated-delta runs 2 Gated DeltaNet layers: prefill on the cpu back end, decode on the cpu "
        "back end"
    ]


@pytest.mark.parametrize("drafts", [DRAFTS, MTP], ids=["ngram", "mtp"])
def test_drafts(model, drafts, steps, monkeypatch):
    with engine(model, speculative_config=drafts) as llm:
        check_in_float32(llm, model, monkeypatch)
    assert set(+steps) >= {"drafts", "drafts+prompts", "accepted drafts", "checkpoint"}


def test_batch_invariance_reaches_the_chunked_operator(model, monkeypatch):
    """vLLM offers that mode only on a GPU, where gpu/ compares the bits."""
    operator = unittest.mock.Mock(wraps=mixer.chunk_gated_delta_rule)
    monkeypatch.setattr(vllm_core, "envs", types.SimpleNamespace(VLLM_BATCH_INVARIANT=True))
    with engine(model, enable_prefix_caching=False) as llm:
        monkeypatch.setattr(mixer, "chunk_gated_delta_rule", operator)
        assert errors(model, generate(llm, random_prompts(VOCABULARY, 70), 1)).max() < FLOAT32_ERROR
    assert operator.call_args.kwargs["batch_invariant"] is True


def test_deferred_writes(model, steps, monkeypatch):
    with engine(model, use_replayssm=True, replayssm_buffer_len=4) as llm:
        check_in_float32(llm, model, monkeypatch)
    assert set(+steps) >= {"decodes+prompts", "appended", "folded"}


@pytest.mark.parametrize("drafts", [DRAFTS, MTP], ids=["ngram", "mtp"])
def test_deferred_writes_with_drafts(model, drafts, steps, monkeypatch):
    with engine(
        model, use_replayssm=True, replayssm_buffer_len=4, speculative_config=drafts
    ) as llm:
        check_in_float32(llm, model, monkeypatch)
        assert layers_of(llm)[0]._replayssm_ring_start.any()
    assert set(+steps) >= {"drafts", "drafts+prompts", "accepted drafts"}


def test_qwen3_next(tmp_path, steps, monkeypatch):
    """Its projections interleave the heads. It has no experts here, since they need native ops."""
    torch.manual_seed(0)
    config = transformers.Qwen3NextConfig(**tiny(1) | HEADS, num_experts=0)
    model = transformers.Qwen3NextForCausalLM(config)
    slow_down(model.eval().requires_grad_(False))
    model.prompt_vocabulary, model.folder = VOCABULARY, str(tmp_path)
    model.save_pretrained(model.folder)
    monkeypatch.setattr(Qwen3NextForCausalLM, "set_moe_parameters", lambda _: None)
    with engine(model, enable_prefix_caching=False) as llm:
        assert serve(llm, model, new_tokens=3)[0] < FLOAT32_ERROR
    assert set(+steps) >= {"prompts", "decodes"}


def test_olmo_hybrid(tmp_path, steps):
    """Its beta reaches 2, which vLLM refuses while it builds a layer on the CPU."""
    torch.manual_seed(0)
    sizes = tiny(1) | HEADS | {"hidden_size": 128, "pad_token_id": None, "eos_token_id": None}
    model = transformers.OlmoHybridForCausalLM(transformers.OlmoHybridConfig(**sizes))
    slow_down(model.eval().requires_grad_(False))
    model.prompt_vocabulary, model.folder = VOCABULARY, str(tmp_path)
    model.save_pretrained(model.folder, save_original_format=False)
    overrides = {"linear_allow_neg_eigval": False}
    with engine(model, hf_overrides=overrides, enable_prefix_caching=False) as llm:
        layers_of(llm)[0].beta_scale = 2.0
        assert serve(llm, model, new_tokens=2)[0] < FLOAT32_ERROR
    assert set(+steps) >= {"prompts", "decodes"}


@pytest.mark.parametrize(
    ("drafts", "kinds"),
    [(None, {"decodes", "decodes+prompts"}), (DRAFTS, {"drafts+prompts", "accepted drafts"})],
    ids=["plain", "drafts"],
)
def test_kimi_delta_attention(kda_model, drafts, kinds, steps, monkeypatch):
    lines = []
    monkeypatch.setattr(vllm_core.logger, "info_once", lines.append)
    with engine(kda_model, speculative_config=drafts) as llm:
        check_in_float32(llm, kda_model, monkeypatch, new_tokens=5 if drafts else 3)
    assert set(+steps) >= {"prompts", "checkpoint", "our norm", *kinds}
    assert lines[0].startswith("gated-delta runs 4 Kimi Delta Attention layers: prefill on the cpu")


def test_bfloat16_hands_over_the_norm_and_compiles_nothing(model, steps, monkeypatch):
    options = {"mamba_ssm_cache_dtype": "bfloat16", "enable_prefix_caching": False}
    with engine(model, dtype="bfloat16", **options) as llm:
        assert serve(llm, model, new_tokens=3)[0] < BFLOAT16_ERROR
        launch = unittest.mock.Mock()
        monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", launch)
        runner = llm.llm_engine.model_executor.driver_worker.model_runner
        qwen_triton_warmup(runner, llm.llm_engine.model_config)
        launch.assert_not_called()
    assert steps["our norm"] > 0 == steps["vLLM's norm"]


def test_tensor_parallelism_on_the_other_convolution_layout(model, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    options = {"worker_extension_cls": "vllm_on_cpu.Probe", "enable_prefix_caching": False}
    with engine(model, tensor_parallel_size=2, **options) as llm:
        assert llm.collective_rpc("pool_shapes") == [[(96, 3), (2, 16, 32)]] * 2
        assert serve(llm, model, new_tokens=3)[0] < FLOAT32_ERROR


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"hf_overrides": {"hidden_act": "gelu"}}, "hidden_act gelu"),
        (
            {"hf_overrides": {"linear_key_head_dim": 264}, "load_format": "dummy"},
            "this model on cpu .*264",
        ),
    ],
)
def test_start_up_stops(model, options, name):
    with (
        pytest.raises(ValueError, match=f"gated-delta cannot serve {name}"),
        engine(model, **options),
    ):
        pass


def test_every_refusal_is_named():
    config = types.SimpleNamespace(hidden_act="gelu")
    engine_config = types.SimpleNamespace(
        mamba_config=types.SimpleNamespace(enable_stochastic_rounding=True),
        kernel_config=types.SimpleNamespace(monokernel=True),
    )
    names = "stochastic-rounding.*monokernel.*gelu"
    with pytest.raises(ValueError, match=names):
        plugin.Layer(config, engine_config)


def test_kimi_delta_attention_takes_no_deferred_writes(monkeypatch):
    load_general_plugins()
    engine_config = types.SimpleNamespace(
        cache_config=CacheConfig(use_replayssm=True),
        mamba_config=types.SimpleNamespace(enable_stochastic_rounding=False),
        kernel_config=types.SimpleNamespace(monokernel=True),
    )
    monkeypatch.setattr(vllm_kda, "get_current_vllm_config", lambda: engine_config)
    with pytest.raises(ValueError, match="--monokernel, --use-replayssm with Kimi Delta Attention"):
        KimiGatedDeltaNetAttention(types.SimpleNamespace(hidden_act="silu"), engine_config)


def test_other_delta_rule_layers_are_refused():
    load_general_plugins()

    class Unknown(OlmoHybridGatedDeltaNetAttention):
        pass

    with pytest.raises(ValueError, match="cannot serve the layer Unknown"):
        Unknown(None, None)


def test_ray_engines_inherit_the_switch():
    load_general_plugins()
    assert "GDN_PLUGIN" in get_env_vars_to_copy()
