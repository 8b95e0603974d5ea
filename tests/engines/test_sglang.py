"""The plugin under SGLang's own back-end test kit, with its real pools and metadata.

The kit's layers forget quickly and barely convolve, so these tests give them other weights, and
judge them by `gated_delta.reference`.
"""

import functools
import logging
import unittest.mock
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.plugins import load_plugins

load_plugins()  # before the kit imports the back end

# ruff: noqa: E402
from sglang.kernels.ops.attention.linear import gdn_replayssm_spec_decode as ring
from sglang.srt.configs.mamba_utils import Mamba2StateDType
from sglang.srt.layers.attention.hybrid_linear_attn_backend import _reconstruct_ssm_from_tuples
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_context
from sglang.test.kits.attention_unittest.attention_methods import gdn_attention as kit
from sglang.test.kits.attention_unittest.attention_methods import kda_attention as kda_kit
from sglang.test.kits.attention_unittest.runner_modes import (
    speculative_target_verify_runner as verify_kit,
)

from gated_delta import reference
from gated_delta._integrations.engines import mixer
from gated_delta._integrations.engines import sglang as plugin

H, HV, K, V, W = 1, 2, 32, 16, 4
D = 2 * H * K + HV * V
SLOTS = 6
assert_close = functools.partial(
    torch.testing.assert_close, atol=1e-5, rtol=1e-5, check_dtype=False
)


def state_dtypes(state, conv, temporal):
    return Mamba2StateDType(conv=conv, temporal=state)


class Setup:
    """One layer, a batch whose request n has slot n + 1, and pools full of random numbers."""

    kit, name, backend_class = kit, "gdn", plugin.Backend
    state_shape, width_name = kit.Mamba2StateShape, "conv_kernel"

    def make_layer(self):
        return kit.RadixLinearAttention(
            0, H, H, HV, K, K, V,
            conv_weights=torch.randn(D, W) / 2,
            bias=torch.randn(D),
            A_log=torch.rand(HV) - 5,
            dt_bias=torch.randn(HV),
        )  # fmt: skip

    def as_the_model_passes(self):
        return self.a, self.b

    def channels_first(self, conv_buffer):
        return conv_buffer

    def __init__(self, monkeypatch, mode, prefixes, lengths=(), flags=None, **pool_options):
        torch.manual_seed(0)
        kit, name = self.kit, self.name
        self.layer = layer = self.make_layer()
        shape, pool, override = (
            self.state_shape.create,
            kit.HybridReqToTokenPool,
            type(get_context()).override_server_args,
        )
        runner = getattr(kit, f"Mock{name.upper()}ModelRunner")
        monkeypatch.setattr(runner, "model", layer, raising=False)
        monkeypatch.setattr(kit, f"_populate_{name}_prefix_state", lambda fixture: None)
        monkeypatch.setattr(
            self.state_shape, "create", lambda **sizes: shape(**sizes | {self.width_name: W})
        )
        monkeypatch.setattr(kit, "HybridReqToTokenPool", lambda **own: pool(**own | pool_options))
        monkeypatch.setattr(
            type(get_context()),
            "override_server_args",
            lambda context, **own: override(context, **own | (flags or {})),
        )
        sizes = layer.num_k_heads, layer.num_v_heads, 16, prefixes, lengths
        self.case = getattr(kit, f"{name.upper()}AttentionCase")("", "torch_native", mode, *sizes)
        fixture = getattr(kit, f"build_{name}_attention_fixture")(
            unittest.TestCase(),
            self.case,
            head_k_dim=layer.head_k_dim,
            head_v_dim=layer.head_v_dim,
            max_context_len=256,
            dtype=torch.float32,
            device="cpu",
            runner_batch_size=SLOTS,
        )
        self.backend, self.batch = fixture.backend, fixture.forward_batch
        self.x = fixture.mixed_qkv
        self.a, self.b = (rows.reshape(len(self.x), -1) for rows in (fixture.a, fixture.b))
        assert type(self.backend.linear_attn_backend) is self.backend_class
        windows = self.channels_first(kit._conv_states(fixture).normal_())
        self.pools = windows, kit._ssm_states(fixture).normal_()
        self.before = [pool.clone() for pool in self.pools]

    def run(self, x=None, graph_size=None):
        """With graph_size, on the static tables that a CUDA graph of that many requests reads."""
        with torch.no_grad(), forward_context(ForwardContext(attn_backend=self.backend)):
            if graph_size is None:
                self.backend.init_forward_metadata(self.batch)
            else:
                self.pad(graph_size)
            return self.layer(self.batch, self.x if x is None else x, *self.as_the_model_passes())

    def pad(self, size):
        batch, linear = self.batch, self.backend.linear_attn_backend
        extra, steps = size - batch.batch_size, self.case.input_lens[0]
        self.x, self.a, self.b = (
            torch.nn.functional.pad(rows, (0, 0, 0, extra * steps), value=torch.nan)
            for rows in (self.x, self.a, self.b)
        )
        requests = torch.nn.functional.pad(batch.req_pool_indices, (0, extra))
        linear.init_cuda_graph_state(size, size * steps)
        linear.forward_metadata = linear._replay_metadata(
            size, requests, batch.forward_mode, batch.spec_info, None, num_padding=extra
        )

    def expected(self, request, tokens):
        """The outputs, and both states, after these tokens of a request."""
        rows = sum(self.case.input_lens[:request]) + torch.tensor(tokens)
        history, state = (pool[request + 1] for pool in self.before)
        if self.case.prefix_lens[request] == 0:
            history, state = torch.zeros_like(history), torch.zeros_like(state)
        inputs = torch.cat([history.T, self.x[rows]]).double()
        windows = inputs.unfold(0, W, 1)
        y = torch.nn.functional.silu((windows * self.layer.conv_weights).sum(-1) + self.layer.bias)
        layer = self.layer
        q, k, v = y[None].split([layer.q_dim, layer.k_dim, layer.v_dim], -1)
        o, state = reference.token_loop(
            q.unflatten(-1, (layer.num_k_heads, -1)),
            k.unflatten(-1, (layer.num_k_heads, -1)),
            v.unflatten(-1, (layer.num_v_heads, -1)),
            self.a[None, rows].unflatten(-1, (layer.num_v_heads, -1)).squeeze(-1),
            self.b[None, rows].sigmoid(),
            initial_state=state.mT[None],
            use_gate_in_kernel=True,
            A_log=layer.A_log,
            dt_bias=layer.dt_bias,
            lower_bound=layer.lower_bound,
            use_qk_l2norm_in_kernel=True,
        )
        return o[0], inputs[1 - W :].T, state[0].mT

    def assert_pools(self, written):
        """`written` gives a slot's request and tokens. Every other slot but 0 keeps its bits."""
        for slot in range(1, SLOTS + 1):
            if slot in written:
                for pool, state in zip(self.pools, self.expected(*written[slot])[1:], strict=True):
                    assert_close(pool[slot], state)
            else:
                for pool, before in zip(self.pools, self.before, strict=True):
                    assert torch.equal(pool[slot], before[slot])

    def assert_advanced(self, o, checkpoints=None):
        whole = [(n, range(length)) for n, length in enumerate(self.case.input_lens)]
        expected = torch.cat([self.expected(*each)[0] for each in whole])
        assert_close(o[0, : len(expected)], expected)
        self.assert_pools(dict(enumerate(whole, 1)) | (checkpoints or {}))


class KdaSetup(Setup):
    """Kimi Linear's layer, with some slow channels."""

    kit, name, backend_class = kda_kit, "kda", plugin.KdaBackend
    state_shape, width_name = kda_kit.KimiLinearStateShape, "conv_kernel_size"
    lower_bound = None

    def make_layer(self):
        return kit.RadixLinearAttention(
            0, HV, HV, HV, K, K, K,
            conv_weights=torch.randn(3 * HV * K, W) / 2,
            bias=torch.randn(3 * HV * K),
            A_log=torch.rand(1, 1, HV, 1) - 0.5,
            dt_bias=-9 * torch.rand(HV * K),
            lower_bound=self.lower_bound,
        )  # fmt: skip

    def as_the_model_passes(self):
        mode = self.batch.forward_mode
        flat = mode.is_decode() or mode.is_target_verify()
        return self.a if flat else self.a.view(1, -1, HV, K), self.b[None]

    def channels_first(self, conv_buffer):
        return conv_buffer.mT


class BoundedKdaSetup(KdaSetup):
    """GLM's layer."""

    lower_bound = -5.0

    def as_the_model_passes(self):
        return self.a if self.batch.forward_mode.is_decode() else self.a[None], self.b[None]


@pytest.fixture
def setup(monkeypatch, request):
    return functools.partial(getattr(request, "param", Setup), monkeypatch)


each_layer = pytest.mark.parametrize("setup", [Setup, KdaSetup, BoundedKdaSetup], indirect=True)
each_kda_layer = pytest.mark.parametrize("setup", [KdaSetup, BoundedKdaSetup], indirect=True)


def test_one_log_line(setup, caplog):
    with caplog.at_level(logging.INFO):
        setup(ForwardMode.DECODE, (5,))
    assert [line for line in caplog.messages if "gated-delta" in line] == [
        "gated-delta runs 1 Gated DeltaNet layers: prefill on the cpu back end, decode on the cpu "
        "back end"
    ]


@pytest.mark.parametrize("mode", [ForwardMode.EXTEND, ForwardMode.MIXED])
@each_layer
def test_fresh_continued_and_one_token_prompts(setup, mode):
    s = setup(mode, (0, 9, 70, 0), (67, 1, 30, 2))
    s.assert_advanced(s.run())


@each_layer
def test_a_padded_prefill_fills_the_engines_output(setup):
    s = setup(ForwardMode.EXTEND, (0, 9), (5, 3))
    s.batch.global_num_token_non_padded_cpu = 8
    s.x, s.a, s.b = (torch.cat([rows, rows * torch.nan]) for rows in (s.x, s.a, s.b))
    o = s.run()
    s.assert_advanced(o)
    assert not o[0, 8:].any()


@each_layer
def test_checkpoints_for_the_prefix_cache(setup):
    s = setup(ForwardMode.EXTEND, (64, 0, 3), (150, 128, 70))
    s.batch.mamba_track_mask = torch.tensor([True, True, False])
    s.batch.mamba_track_seqlens = torch.tensor([64 + 65, 128, -1])  # 65 asks for 64
    s.batch.mamba_track_indices = torch.tensor([6, 4, 5])
    s.assert_advanced(s.run(), {6: (0, range(64)), 4: (1, range(128))})


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_inference_asks_for_batch_invariance(setup, monkeypatch, deterministic):
    s = setup(
        ForwardMode.EXTEND, (0, 9), (67, 3), {"enable_deterministic_inference": deterministic}
    )
    operator = unittest.mock.Mock(wraps=mixer.chunk_gated_delta_rule)
    monkeypatch.setattr(mixer, "chunk_gated_delta_rule", operator)
    s.assert_advanced(s.run())
    assert operator.call_args.kwargs["batch_invariant"] is deterministic


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("mode", "lengths"), [(ForwardMode.EXTEND, (67, 3)), (ForwardMode.DECODE, ())]
)
def test_16_bit_states(setup, monkeypatch, dtype, mode, lengths):
    monkeypatch.setattr(kit, "Mamba2StateDType", functools.partial(state_dtypes, dtype))
    s = setup(mode, (4, 15), lengths)
    assert s.pools[1].dtype == dtype
    whole = [s.expected(n, range(length)) for n, length in enumerate(s.case.input_lens)]
    o, _, states = zip(*whole, strict=True)
    assert_close(s.run()[0], torch.cat(o))
    assert_close(s.pools[1][1:3], torch.stack(states), rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("graph_size", [None, 5])
@each_layer
def test_decode(setup, graph_size):
    s = setup(ForwardMode.DECODE, (4, 15, 16))
    s.assert_advanced(s.run(graph_size=graph_size))


@each_kda_layer
def test_kda_decode_with_a_checkpoint_is_sglangs_own(setup, monkeypatch):
    def decode():
        s = setup(ForwardMode.DECODE, (63, 15))
        s.batch.mamba_track_mask = torch.tensor([True, False])
        s.batch.mamba_track_indices = torch.tensor([6, 5])
        # Triton's interpreter cannot run SGLang's packed kernel.
        s.backend.linear_attn_backend.kernel_dispatcher.supports_packed_decode = False
        return s, s.run()

    s, o = decode()
    s.assert_advanced(o, {6: (0, range(1))})
    monkeypatch.delattr(plugin.KdaBackend, "forward_decode")
    stock, expected = decode()
    assert_close((o, s.pools), (expected, stock.pools))


def test_decode_from_whole_projections_with_a_checkpoint(setup):
    s = setup(ForwardMode.DECODE, (63, 15))
    s.batch.mamba_track_mask = torch.tensor([True, False])
    s.batch.mamba_track_indices = torch.tensor([6, 5])
    z = torch.randn(2, HV, V)
    o, gate = s.run((torch.cat([s.x, z.flatten(1)], 1), torch.cat([s.b, s.a], 1)))
    assert torch.equal(gate, z)
    s.assert_advanced(o, {6: (0, range(1))})


def test_deferred_writes(setup):
    """Logs of four records fill at step 4, and request 0 reaches a tracked length at step 6."""
    s = setup(
        ForwardMode.DECODE,
        (250, 15),
        flags={"enable_linear_replayssm": True, "mamba_track_interval": 256},
        enable_linear_replayssm=True,
        linear_replayssm_cache_len=4,
    )
    steps = 6
    x, a, b = (torch.randn(steps, *rows.shape) for rows in (s.x, s.a, s.b))
    outputs, written = [], []
    for step in range(steps):
        s.x, s.a, s.b = x[step], a[step], b[step]
        before = s.pools[1].clone()
        outputs.append(s.run()[0])
        written.append([not torch.equal(s.pools[1][slot], before[slot]) for slot in (1, 2)])
        s.batch.seq_lens_cpu += 1
    assert torch.tensor(written).nonzero().tolist() == [[3, 0], [3, 1], [5, 0]]
    s.x, s.a, s.b = (rows.flatten(0, 1) for rows in (x, a, b))  # the requests alternate
    for request, folded in (0, 6), (1, 4):
        tokens = range(0, 2 * steps, 2)
        assert_close(torch.stack(outputs)[:, request], s.expected(request, tokens)[0])
        assert_close(s.pools[1][request + 1], s.expected(request, tokens[:folded])[2])


CHAIN, TREE = [[0], [0, 1], [0, 1, 2]], [[0], [0, 1], [0, 2]]


@pytest.mark.parametrize("graph_size", [None, 3])
@pytest.mark.parametrize(
    ("setup", "paths", "records", "flags"),
    [
        (Setup, CHAIN, True, {}),
        (Setup, CHAIN, False, {}),
        (Setup, CHAIN, False, {"enable_linear_replayssm": True}),
        (Setup, TREE, False, {}),
        (KdaSetup, CHAIN, False, {}),
        (BoundedKdaSetup, TREE, False, {}),
    ],
    ids=["records", "states", "states beside an idle log", "tree", "KDA chain", "KDA tree"],
    indirect=["setup"],
)
def test_drafts_and_their_commit(setup, paths, records, flags, graph_size):
    topk = 1 if paths is CHAIN else 2
    flags = flags | {"speculative_eagle_topk": topk}
    s = setup(
        ForwardMode.TARGET_VERIFY,
        (4, 15),
        (3, 3),
        flags,
        **flags,
        enable_linear_lossless_verify=records,
    )
    verify_kit._prepare_spec_verify_batch(
        s.case, s.batch, topk=topk, spec_kind="eagle", device="cpu"
    )
    o = s.run(graph_size=graph_size)
    expected = [s.expected(request, path)[0][-1] for request in (0, 1) for path in paths]
    assert_close(o[0, :6], torch.stack(expected))
    assert torch.equal(s.pools[1], s.before[1])

    # SGLang replays the records itself. Its copies out of the other buffers run only on a GPU.
    linear, last = s.backend.linear_attn_backend, torch.tensor([0, 2])
    cache = linear.state_pool.get_speculative_mamba2_params_all_layers()
    slots, rows = torch.tensor([1, 2]), linear.verify_intermediate_state_indices[:2]
    s.pools[0][slots] = s.channels_first(cache.intermediate_conv_window[0][0, rows, last])
    if records:
        buffers = cache.intermediate_ssm_u, cache.intermediate_ssm_k, cache.intermediate_ssm_g
        _reconstruct_ssm_from_tuples(cache.temporal, *buffers, slots, rows, last, use_ptx=False)
    else:
        s.pools[1][slots] = cache.intermediate_ssm[0, rows, last]
    s.assert_pools({1: (0, paths[0]), 2: (1, paths[2])})


@pytest.mark.parametrize("graph_size", [None, 3])
def test_drafts_with_deferred_writes(setup, graph_size):
    """SGLang's own kernels move the cursors and fold, until request 0 has wrapped its ring."""
    flags = {"speculative_eagle_topk": 1, "enable_linear_replayssm_spec": True}
    s = setup(ForwardMode.TARGET_VERIFY, (4, 15), (3, 3), flags, **flags)
    verify_kit._prepare_spec_verify_batch(s.case, s.batch, topk=1, spec_kind="eagle", device="cpu")
    linear, accepted = s.backend.linear_attn_backend, torch.tensor([3, 2], dtype=torch.int32)
    pool, slots = linear.state_pool, torch.tensor([1, 2])
    cache = pool.get_speculative_mamba2_params_all_layers()
    steps = 6
    x, a, b = (torch.randn(steps, *rows.shape) for rows in (s.x, s.a, s.b))
    outputs = []
    for step in range(steps):
        s.x, s.a, s.b = x[step], a[step], b[step]
        outputs.append(s.run(graph_size=graph_size)[0, :6])
        s.pools[0][slots] = cache.intermediate_conv_window[0][0, [0, 1], accepted - 1]
        cursors = {
            "write_pos": pool.replayssm_spec_write_pos,
            "cache_base": pool.replayssm_cache_base,
            "is_flush": pool.replayssm_is_flush,
            "state_batch_indices": slots,
            "replay_indices": linear.forward_metadata.request_units[:2],
        }
        ring.commit_gdn_replayssm_spec(
            **cursors, num_accepted=accepted, max_cache_len=16, max_spec_len=3
        )
        ring.commit_gdn_replayssm_circular(
            **cursors,
            checkpoint_state=cache.temporal,
            d_cache=cache.replayssm_d,
            k_cache=cache.replayssm_k,
            g_cache=cache.replayssm_g,
            d_residual_cache=cache.replayssm_rawv,
            k_residual_cache=cache.replayssm_rawk,
            accept_lens=accepted,
        )
    s.x, s.a, s.b = (rows.flatten(0, 1) for rows in (x, a, b))
    for request, count, folded in (0, 3, 12), (1, 2, 12):
        tokens = [6 * step + draft for step in range(steps) for draft in range(count)]
        assert_close(torch.cat(outputs)[3 * request :][tokens], s.expected(request, tokens)[0])
        assert_close(s.pools[1][request + 1], s.expected(request, tokens[:folded])[2])


@each_kda_layer
def test_kda_drafts_with_tokens_past_the_last_request(setup):
    s = setup(ForwardMode.TARGET_VERIFY, (4, 15), (3, 3))
    verify_kit._prepare_spec_verify_batch(s.case, s.batch, topk=1, spec_kind="eagle", device="cpu")
    s.x, s.a, s.b = (torch.cat([rows, rows[:2] * torch.nan]) for rows in (s.x, s.a, s.b))
    expected = [s.expected(request, range(3))[0] for request in (0, 1)]
    assert_close(s.run()[0], torch.cat([*expected, torch.zeros(2, HV, K)]))


@pytest.mark.parametrize(
    "flag",
    [
        "enable_mamba_cache_stochastic_rounding",
        "enable_mis",
        "enable_nvidia_megakernel",
        "enable_torch_compile",
        "enable_two_batch_overlap",
        "enable_unified_memory",
    ],
)
def test_a_flag_stops_start_up(setup, flag):
    with pytest.raises(ValueError, match=f"gated-delta cannot serve --{flag.replace('_', '-')}\\."):
        setup(ForwardMode.DECODE, (5,), flags={flag: True})


@pytest.mark.parametrize(
    "name", ["SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND", "SGLANG_ENABLE_PP_SPEC"]
)
def test_a_variable_stops_start_up(setup, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with pytest.raises(ValueError, match=f"gated-delta cannot serve {name}"):
        setup(ForwardMode.DECODE, (5,))


def test_every_other_refusal_is_named(monkeypatch):
    graphs = kit.CudaGraphConfig(prefill=kit.PhaseConfig(backend=kit.Backend.FULL))
    flags = {
        "enable_deterministic_inference": True,
        "enable_mixed_chunk": True,
        "_mamba_cache_chunk_size": 96,
    }
    with get_context().override_server_args(cuda_graph_config=graphs, **flags):
        monkeypatch.setattr(plugin, "is_dp_attention_enabled", lambda: True)
        runner = SimpleNamespace(
            model=kit.RadixLinearAttention(0, H, H, HV, K, K, V, activation=None),
            model_config=SimpleNamespace(
                hf_config=SimpleNamespace(gdn_round_beta_to_input_dtype=True)
            ),
        )
        names = "mixed-chunk.*data-parallel.*full CUDA.*cache chunk.*round_beta.*SiLU"
        with pytest.raises(ValueError, match=names):
            plugin.Backend(runner)


def test_sglang_does_not_swallow_a_failed_plugin(monkeypatch):
    monkeypatch.setattr("sglang.srt.plugins._plugins_loaded", False)
    monkeypatch.setattr(plugin, "is_hip", lambda: True)
    with pytest.raises(SystemExit, match="cannot serve ROCm"):
        load_plugins()


def test_every_refusal_of_kimi_delta_attention_is_named(monkeypatch):
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "compact")
    flags = {"enable_mis": True, "_mamba_cache_chunk_size": 64}
    flags |= {"enable_linear_replayssm": True, "enable_linear_replayssm_spec": True}
    with get_context().override_server_args(cuda_graph_config=kit.CudaGraphConfig(), **flags):
        layer = kit.RadixLinearAttention(0, HV, HV, HV, K, K, K)
        names = (
            "enable-mis.*linear-replayssm with Kimi.*spec with Kimi.*MODE=compact.*a draft model"
        )
        with pytest.raises(ValueError, match=names):
            kda_kit.KDAAttnBackend(SimpleNamespace(model=layer, is_draft_worker=True))
