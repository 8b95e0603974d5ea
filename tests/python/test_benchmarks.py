"""The benchmarks' references, tables and chart, on the CPU with a stopped clock."""

import json
import math
import types

import pytest
import torch

import batches
import channel_gates
import clock
import conv_norm
import cpu
import cpu_onnxruntime
import cpu_step
import decode
import decode_step
import engine_kernels
import multiprocessors
import options
import prefill
import report
import stages
import training
from gated_delta import chunk_gated_delta_rule
from oracle import tolerance

SMALL = batches.Batch(2, 4, [130, 5], 32, 48)


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    """Every call takes 4 microseconds, and a copy takes one for each byte."""
    monkeypatch.setattr(clock, "device_time", lambda call, repeats=1: (call(), 4.0)[1])
    monkeypatch.setattr(clock, "eager_device_time", clock.device_time)
    monkeypatch.setattr(clock, "host_time", clock.device_time)
    monkeypatch.setattr(clock, "wall_time", clock.device_time)
    monkeypatch.setattr(clock, "peak_mib", lambda call: (call(), 7.0)[1])
    monkeypatch.setattr(clock, "copy_floor", float)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "no GPU")


def test_wall_times_are_medians_of_the_timed_parts(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    def sample_taking(*seconds):
        remaining = list(seconds)

        def sample():
            now[0] += 100
            return lambda: now.__setitem__(0, now[0] + remaining.pop())

        return sample

    samples = [sample_taking(1, 9, 2), sample_taking(5, 5, 7)]
    assert clock.wall_times(samples, seconds=0) == [2e6, 5e6]


@pytest.mark.parametrize("stage", stages.STAGE_INPUTS)
def test_leaderboard_entry_is_well_within_the_tolerance(stage):
    ours = stages.load_entry(stages.OUR_ENTRIES / f"{stage}.py")
    kernels = {"ours": ours, "nan": lambda data: ours(tuple(x * math.nan for x in data))}
    row = stages.compare(stage, (2, 128, 4, 64, 64), kernels, "cpu")
    assert row.errors["ours"] < 0.1
    assert math.isnan(row.errors["nan"])


def test_prefill_row_survives_a_contender_that_fails(capsys):
    row = prefill.compare(SMALL, ["portable", "gated_delta"], "cpu")
    assert row.microseconds == {"gated_delta": 4.0}
    assert 0 < row.errors["gated_delta"] < tolerance(torch.bfloat16)
    assert "portable failed" in capsys.readouterr().err
    tokens = 135 * (2 * 2 * 32 * 2 + 2 * 4 * 48 * 2 + 2 * 4 * 4)
    assert row.floor == tokens + 2 * 2 * 4 * 32 * 48 * 4 + 3 * 4


@pytest.mark.parametrize("variants", [options.VARIANTS, options.POOLS], ids=["options", "pools"])
def test_every_option_restates_the_same_problem(variants):
    row = options.option_costs(SMALL, "cpu", variants)
    assert row.errors.keys() == variants.keys()
    assert all(error < tolerance(torch.bfloat16) for error in row.errors.values())


def test_checkpoint_variant_fills_every_slot():
    x = batches.Batch(1, 1, [5, 4100, 2048], 8, 8).arguments("cpu")
    _, pool = chunk_gated_delta_rule(**x | options.POOLS["float32, checkpoints"](x))
    assert pool.flatten(1).any(1).tolist() == [True] * 6


def test_channel_gates_rows():
    batch = SMALL._replace(lowest_bias=batches.SLOW_CHANNELS)
    row = channel_gates.beside_scalar_gates(batch, ["gated_delta"], "cpu", "cpu")
    assert row.microseconds == {"gated_delta": 4.0, channel_gates.SCALAR: 4.0}
    for each in (row, training.compare(batch, ["gated_delta"], "cpu")):
        assert 0 < each.errors["gated_delta"] < tolerance(torch.bfloat16)


def test_multiprocessors_row():
    row = multiprocessors.compare(SMALL, "cpu", "cpu")
    assert len(row.microseconds) == 4
    assert 0 < max(row.errors.values()) < tolerance(torch.bfloat16)


def test_training_row():
    row = training.compare(SMALL, ["portable", "gated_delta"], "cpu")
    assert row.notes == {"gated_delta": "7 MiB"}
    assert 0 < row.errors["gated_delta"] < 0.008


@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16])
def test_decode_and_verify_rows(pool_dtype):
    step = decode.Step(3, pool_dtype, heads=(2, 4), head_size=16)
    rows = [
        *decode.verify_rows(step, ["gated_delta"], "cpu"),
        *decode.host_rows(step, ["gated_delta"], "cpu"),
    ]
    assert [row.notes.get("gated_delta") for row in rows] == ["1.00x"] * 3 + [None] * 2
    assert all(0 < row.errors["gated_delta"] < tolerance(torch.bfloat16) for row in rows)


def test_conv_and_norm_rows():
    rows = [*conv_norm.conv_rows(16, "packed", [9, 1], "cpu"), *conv_norm.norm_rows(2, 5, "cpu")]
    x, taps, heads, weight = 2 * 10 * 16, 2 * 16 * 4, 2 * 5 * 2 * 128, 2 * 128
    floors = [2 * x + taps, 3 * x + 2 * taps, 3 * heads + weight, 5 * heads + 2 * weight]
    assert [row.floor for row in rows] == floors
    assert all(0 < row.errors["gated_delta"] < tolerance(torch.bfloat16) for row in rows)


def test_head_size_and_length_rows():
    assert options.head_size(SMALL, "cpu").label == "K/V 32/48, 2/4 heads, 1 x 130 + 1 x 5"
    assert options.length(SMALL, "cpu").cell("gated_delta").startswith("4.0 (29.6 ns a token, ")


def test_cpu_rows():
    x = cpu.arguments(20, 1, 2)
    doubled = {report.OURS: cpu.ours, "doubled": lambda x: lambda: [2 * y for y in cpu.ours(x)()]}
    row = cpu.compare("label", doubled, x)
    assert list(map(row.cell, doubled)) == ["4.0", "4.0 (1, 1.0x)"]
    assert [y.shape for y in cpu.training_step(cpu.ours, x)()] == [y.shape for y in x.values()]


@pytest.mark.parametrize("tokens", [1, 70])
def test_onnx_runtime_computes_the_same(tokens, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    contenders = {report.OURS: cpu.ours, "peer": cpu_onnxruntime.bind}
    x = cpu.arguments(tokens, 2, 2)
    for given in (x, batches.with_channel_gates(x)):
        assert cpu.compare("label", contenders, given).errors["peer"] < 1e-5


def test_speed_up_is_on_each_rows_best_peer():
    rows = [
        report.Row("first", None, {report.OURS: 100, "a": 200, "b": 3200, "not a peer": 1}),
        report.Row("second", None, {report.OURS: 100, "a": 1800, "b": 800, "not a peer": 1}),
    ]
    assert report.markdown(rows, "Floor", {"a", "b"}, mean=True).splitlines()[2:] == [
        "| first | 100 | 200 | 3,200 | 1.0 | 2.00x |",
        "| second | 100 | 1,800 | 800 | 1.0 | 8.00x |",
        "| Geometric mean | 100 | 600 | 1,600 | 1.0 | 4.00x |",
    ]


def test_table_json_and_chart(tmp_path, capsys):
    chart = pytest.importorskip("chart", reason="needs matplotlib")
    rows = [
        report.Row("short", 1.0, {"gated_delta": 2.0, "fla": 5.0}, {"fla": 0.0041}),
        report.Row("long", 4.0, {"gated_delta": 8.0}),
    ]
    report.Report(tmp_path / "results.json").add("prefill", "Caption.", rows)
    assert capsys.readouterr().out.splitlines()[-4:-1] == [
        "| short | 1.0 | 2.0 | 5.0 (0.0041) |",
        "| long | 4.0 | 8.0 | - |",
        "| Geometric mean | 2.0 | 4.0 | - |",
    ]
    assert json.loads((tmp_path / "results.json").read_text())["tables"]["prefill"][1]["floor"] == 4
    chart.draw(tmp_path / "results.json", tmp_path / "chart.svg")
    assert ">FLA<" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("tokens", [1, 4])
def test_the_whole_step_is_its_single_calls(tokens, deferred):
    case = decode_step.Case(3, tokens, heads=(1, 2), head_size=16)
    layer = decode_step.Layer(case, None, "cpu")

    def separately(step):
        layer.our_convolution(step)
        layer.our_rule(step, deferred)
        layer.our_norm(step)
        if tokens > 1 and not deferred:
            layer.our_commit(step)

    _, whole = decode_step.step_calls(layer, deferred)
    assert layer.difference(separately, whole) < 1e-5
    assert layer.difference(layer.our_convolution, whole) > 0.1


def test_the_cpu_step_is_its_three_calls(monkeypatch):
    separate, whole, deferred = (cpu_step.Layer((1, 2), torch.float32, 16) for _ in range(3))
    for log in deferred.cycle():
        expected = separate.three_calls()
        torch.testing.assert_close(whole.step(), expected)
        torch.testing.assert_close(deferred.step(log), expected)
    torch.testing.assert_close(deferred.state, separate.state)
    monkeypatch.setattr(clock, "wall_times", lambda samples, seconds: [96, 64, 48])
    assert cpu_step.compare("label", whole).cell("with a log") == "3.0 (2.00x)"


def test_the_engines_kernels_need_their_wheels(tmp_path):
    with pytest.raises(FileNotFoundError, match="nor a wheel of vllm"):
        engine_kernels.Kernels(tmp_path)
