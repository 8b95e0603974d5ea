"""The direct eager call and the torch.library ops behave as PyTorch's own operators do."""

import concurrent.futures

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from gated_delta import chunk_cumsum, chunk_gated_delta_rule
from oracle import assert_same_bits, chain, make_inputs, run, stage_inputs


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_are_accepted_when_gradients_are_off(device, mode):
    x = make_inputs(device)
    parameters = {name: torch.nn.Parameter(tensor) for name, tensor in x.items()}
    with mode():
        results = run(**parameters)
    assert_same_bits(results, run(**x))
    assert not any(result.requires_grad for result in results)
    assert all(result.is_inference() == (mode is torch.inference_mode) for result in results)


def test_autocast_casts_nothing(device):
    x = make_inputs(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        results = run(**x)
    assert_same_bits(results, run(**x))


def test_outputs_ignore_the_default_device():
    x = make_inputs("cpu")
    with torch.device("meta"):
        results = run(**x)
    assert_same_bits(results, run(**x))


def test_subclass_sees_the_op():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x = make_inputs("cpu")
    o, _ = run(**x | {"beta": x["beta"].as_subclass(Watched)})
    assert torch.ops.gated_delta.chunk_gated_delta_rule.default in seen
    assert_same_bits(o.as_subclass(torch.Tensor), run(**x)[0])


def test_fake_tensors_get_shapes():
    x = make_inputs("cpu", K=32, V=48, offsets=[0, 1, 2, 70]) | {"initial_state": None}
    mode = FakeTensorMode()
    fakes = {name: t if t is None else mode.from_tensor(t) for name, t in x.items()}
    o, final_state = run(**fakes, state_v_first=True)
    assert (o.shape, o.dtype) == ((1, 70, 4, 48), torch.bfloat16)
    assert (final_state.shape, final_state.dtype) == ((3, 4, 48, 32), torch.float32)


def test_tracing_on_real_tensors_records_the_op():
    x = make_inputs("cpu")
    graph = make_fx(lambda inputs: run(**inputs))(x)
    x["v"] = -x["v"]
    assert_same_bits(graph(x), run(**x))


def test_vmap_loops_over_the_op():
    gates = make_inputs("cpu", B=3)["g"]
    assert_same_bits(torch.vmap(chunk_cumsum)(gates[:, None])[:, 0], chunk_cumsum(gates))


def test_calls_from_several_threads():
    cases = [make_inputs("cpu", T=T) for T in range(60, 68)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: run(**x), cases))
    assert_same_bits(results, [run(**x) for x in cases])


@pytest.mark.parametrize("output_final_state", [False, True])
def test_one_compiled_graph_serves_every_length(device, output_final_state, compile_once):
    def layer(x):
        return chunk_gated_delta_rule(
            **x, scale=0.25, output_final_state=output_final_state, use_cache=True
        )

    compiled = compile_once(layer, "inductor" if device == "cpu" else "aot_eager")
    for offsets in ([0, 5, 6, 7, 8, 70], [0, 1, 2, 3, 4, 5, 6, 133]):
        x = make_inputs(device, T=offsets[-1], offsets=offsets)
        assert_same_bits(compiled(x), layer(x))


def test_compiled_stages(compile_once):
    compiled = compile_once(chain)
    for T in (70, 200):
        x = stage_inputs("cpu", torch.float32, T)
        assert_same_bits(compiled(**x), chain(**x))


def test_compiled_stage_refuses_gradients():
    g = make_inputs("cpu")["g"].requires_grad_()
    with pytest.raises(NotImplementedError, match=r"^g requires a gradient"):
        torch.compile(chunk_cumsum, backend="aot_eager")(g)


@pytest.mark.parametrize("output_final_state", [False, True])
def test_opcheck_of_the_operator(output_final_state):
    x = make_inputs("cpu", K=16, V=24, offsets=[0, 3, 70])
    flags = (False,) * 6
    arguments = (*x.values(), None, None, 0.5, *flags, output_final_state, "auto")
    report = torch.library.opcheck(torch.ops.gated_delta.chunk_gated_delta_rule, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("stage", "names"),
    [
        ("chunk_cumsum", "g"),
        ("chunk_wy_matrix", "k beta g"),
        ("recompute_w_u", "k v beta A g"),
        ("chunk_fwd_h", "k w u g"),
        ("chunk_fwd_o", "q k v_new h g scale"),
    ],
)
def test_opcheck_of_a_stage(stage, names):
    x = stage_inputs("cpu", torch.bfloat16)
    x |= chain(**x) | {"scale": None}
    arguments = (*(x[name] for name in names.split()), "auto")
    report = torch.library.opcheck(getattr(torch.ops.gated_delta, stage), arguments)
    assert set(report.values()) == {"SUCCESS"}
