"""Times the CPU back end in float32: beside ggml and Transformers, and on more and more threads.

python bench/cpu.py
python bench/cpu.py --ggml llama.cpp/build/bin --threads 8 --tables inference training
"""

import argparse
import functools
import importlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import batches
import cpu_ggml
import gated_delta

Call = Callable[[], Sequence[Tensor]]
Contender = Callable[[batches.Arguments], Call]
Cells = dict[str, str]

HEADS = 16
HEAD_SIZE = 128
_TABLES = ("inference", "training", "threads")
_SECONDS_FOR_EACH = 0.25


def microseconds(call: Callable[[], object]) -> float:
    """The median of at least three calls, after one that warms up."""
    call()
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS_FOR_EACH
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def arguments(tokens: int, key_heads: int = HEADS, value_heads: int = HEADS) -> batches.Arguments:
    """The tensors of one sequence."""
    x = batches.Batch(key_heads, value_heads, [tokens], HEAD_SIZE, HEAD_SIZE).arguments("cpu")
    return {name: x[name].float() for name in ("q", "k", "v", "g", "beta", "initial_state")}


def _bind(chunked: Callable[..., Any], recurrent: Callable[..., Any], x: batches.Arguments) -> Call:
    rule = recurrent if x["q"].shape[1] == 1 else chunked
    rest = {name: x[name] for name in ("g", "beta", "initial_state")}
    return functools.partial(rule, x["q"], x["k"], x["v"], **rest, output_final_state=True)


def ours(x: batches.Arguments) -> Call:
    return _bind(
        gated_delta.chunk_gated_delta_rule, gated_delta.fused_recurrent_gated_delta_rule, x
    )


def transformers(x: batches.Arguments) -> Call:
    model = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    return _bind(model.torch_chunk_gated_delta_rule, model.torch_recurrent_gated_delta_rule, x)


def training_step(contender: Contender, x: batches.Arguments) -> Call:
    """Gives every gradient, through o and the final state."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in x.items()}
    forward = contender(leaves)
    upstream = (x["v"], x["initial_state"])
    return lambda: torch.autograd.grad(forward(), list(leaves.values()), upstream)


def compare(contenders: dict[str, Contender], x: batches.Arguments) -> Cells:
    """The first contender's time; each other's, its ratio, and how far its results are."""
    (first, bind), *others = contenders.items()
    call = bind(x)
    expected, baseline = call(), microseconds(call)
    cells = {first: f"{baseline:.0f}"}
    for name, bind in others:
        call = bind(x)
        pairs = zip(call(), expected, strict=True)
        difference = max(float(torch.dist(got, want) / want.norm()) for got, want in pairs)
        taken = microseconds(call)
        cells[name] = f"{taken:.0f} ({taken / baseline:.1f}x, {difference:.0e})"
    return cells


def inference_rows(contenders: dict[str, Contender]) -> Iterator[Cells]:
    """The floor is the rule's 3 K V multiply-adds a token, at the rate of a large product."""
    square = torch.randn(1536, 1536)
    per_multiply_add = microseconds(lambda: square @ square) / len(square) ** 3
    for tokens in (1, 512, 4096):
        floor = 3 * HEAD_SIZE**2 * HEADS * tokens * per_multiply_add
        with torch.inference_mode():
            cells = compare(contenders, arguments(tokens))
        yield {"Tokens": str(tokens), "Matmul floor": f"{floor:.0f}"} | cells


def training_rows(contenders: dict[str, Contender]) -> Iterator[Cells]:
    steps: dict[str, Contender] = {
        name: functools.partial(training_step, bind) for name, bind in contenders.items()
    }
    for tokens in (512, 4096):
        yield {"Tokens": str(tokens)} | compare(steps, arguments(tokens))


def thread_rows(most: int) -> Iterator[Cells]:
    calls = {}
    for key_heads, value_heads in ((16, 32), (2, 4)):
        x = arguments(2048, key_heads, value_heads)
        calls[f"Prefill, {key_heads}/{value_heads} heads"] = ours(x)
        calls[f"Training, {key_heads}/{value_heads} heads"] = training_step(ours, x)
    calls["Decode, 16/32 heads"] = ours(arguments(1, 16, 32))
    for threads in sorted({most, *(2**power for power in range(most.bit_length()))}):
        torch.set_num_threads(threads)
        times = {name: f"{microseconds(call):.0f}" for name, call in calls.items()}
        yield {"Threads": str(threads)} | times


def _print_table(caption: str, rows: Iterator[Cells]) -> None:
    finished = list(rows)
    lines = [list(finished[0]), ["---:"] * len(finished[0]), *(row.values() for row in finished)]
    print(caption, "", *(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ggml", type=Path, help="the folder of a libggml-cpu.so")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=_TABLES)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    trainable: dict[str, Contender] = {"gated_delta": ours}
    if importlib.util.find_spec("transformers"):
        sys.modules["fla"] = None  # type: ignore[assignment]  # or it takes FLA's GPU kernels
        trainable["transformers"] = transformers
    ggml = {"ggml": functools.partial(cpu_ggml.bind, args.ggml)} if args.ggml else {}

    print("Microseconds (times ours, relative RMS difference from ours).\n")
    if "inference" in args.tables:
        _print_table(f"Inference, {args.threads} threads", inference_rows(trainable | ggml))
    if "training" in args.tables:
        _print_table(f"Forward and backward, {args.threads} threads", training_rows(trainable))
    if "threads" in args.tables:
        _print_table("Our time for 2,048 tokens, or for one", thread_rows(args.threads))


if __name__ == "__main__":
    main()
