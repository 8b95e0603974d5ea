"""Times vLLM end to end with CUDA graphs, on its own kernels and with the plugin.

The model has Qwen3.5-0.8B's configuration, random bfloat16 weights and float32 states. Each
configuration gets a process of its own; one that fails to start leaves its column empty. vLLM and
this package must be installed, since vLLM finds the plugin by its entry point.

python bench/engines.py --json engines.json
"""

import argparse
import collections
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch

from models import QWEN3_5_0_8B
from report import OURS, Report, Row, command_line

DEFERRED = {"use_replayssm": True}
NO_PREFIX_CACHE = {"enable_prefix_caching": False}
# Ours are first, so that any cache which the runs share is coldest for them.
CONFIGURATIONS: dict[str, dict[str, Any]] = {
    OURS: {},
    f"{OURS}, deferred writes": DEFERRED,
    f"{OURS}, deferred, no prefix cache": DEFERRED | NO_PREFIX_CACHE,
    "stock": {},
    "stock, deferred writes": DEFERRED,
    "stock, deferred, no prefix cache": DEFERRED | NO_PREFIX_CACHE,
    "stock, Triton prefill": {"gdn_prefill_backend": "triton"},
}
# The convolution, the gates, the rule and the norm. PyTorch's copies are left out on both sides.
LAYER_KERNELS = re.compile(
    r"gdn|delta_?rule|causal_conv1d|post_conv|l2norm|chunk_|solve_tril|merge_16x16|recompute_w_u"
    r"|layer_norm_fwd|replayssm|gather_initial_states|scatter_states|store_cache_checkpoints",
    re.IGNORECASE,
)
OFFLINE = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that the profiler sees the engine's kernels
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHORT_PROMPT = 16
MIXED_WINDOW = 4  # steps, enough for a prompt to pass through the scheduler's queue


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


class Engine:
    """A running vLLM. Every prompt is new, so that none hits the prefix cache."""

    def __init__(self, llm: Any, repeats: int) -> None:
        self.llm, self.repeats = llm, repeats
        self.profiles: list[dict[str, float]] = []  # each kernel's microseconds, in each run
        self.steps = 0  # of the last `finish`
        self._generator = torch.Generator().manual_seed(0)
        self._ids = map(str, itertools.count())

    def add(self, count: int, length: int, new_tokens: int, **options: Any) -> list[str]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self.llm.llm_engine
        shape, vocabulary = (count, length), engine.model_config.get_vocab_size()
        sampling = SamplingParams(
            temperature=0,
            max_tokens=new_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,  # as LLM.generate asks
            **options,
        )
        return [
            engine.add_request(next(self._ids), {"prompt_token_ids": prompt}, sampling)
            for prompt in torch.randint(vocabulary, shape, generator=self._generator).tolist()
        ]

    def step(self, count: int) -> None:
        for _ in range(count):
            self.llm.llm_engine.step()

    def finish(self) -> list[Any]:
        results, self.steps = [], 0
        while self.llm.llm_engine.has_unfinished_requests():
            self.steps += 1
            results += [each for each in self.llm.llm_engine.step() if each.finished]
        return results

    def wall_time(self, count: int, length: int, new_tokens: int) -> float:
        """The median microseconds for a batch of requests, after one batch to warm up."""
        times = []
        for _ in range(1 + self.repeats):
            self.add(count, length, new_tokens)
            start = time.perf_counter()
            self.finish()
            times.append(1e6 * (time.perf_counter() - start))
        if new_tokens >= MIXED_WINDOW and self.steps >= 2 * new_tokens:
            sys.exit(f"the cache does not hold {count} requests at once")
        return statistics.median(times[1:])

    def kernel_time(self, run: Callable[[], object]) -> float:
        """The microseconds during `run` in which a Gated DeltaNet layer's kernel runs."""
        synchronize()
        with torch.profiler.profile(
            activities=[getattr(torch.profiler.ProfilerActivity, DEVICE.upper())]
        ) as profile:
            run()
            synchronize()
        events = cast(Any, profile.profiler).kineto_results.events()
        spans = [
            (e.start_ns(), e.end_ns(), e.name()) for e in events if e.device_type().name == "CUDA"
        ]
        # A dependent launch starts early and waits. That time is the earlier kernel's.
        times: dict[str, float] = collections.defaultdict(float)
        busy_until = 0
        for begin, end, name in sorted(spans):
            times[name] += max(0, end - max(begin, busy_until)) / 1e3
            busy_until = max(busy_until, end)
        self.profiles.append(times)
        return sum(time for name, time in times.items() if LAYER_KERNELS.search(name))

    def batch_kernel_time(self, count: int, length: int, new_tokens: int) -> float:
        """The median of three batches, or one batch of many steps."""
        times = []
        for _ in range(3 if new_tokens == 1 else 1):
            self.add(count, length, new_tokens)
            times.append(self.kernel_time(self.finish))
        return statistics.median(times)

    def mixed_kernel_time(self, decodes: int, length: int) -> float:
        """Of a step with one prompt beside the decodes: a window of steps, less its plain ones."""
        self.add(decodes, SHORT_PROMPT, 3 * MIXED_WINDOW + 2)
        self.step(MIXED_WINDOW)
        plain = self.kernel_time(lambda: self.step(MIXED_WINDOW))
        self.add(1, length, 1)
        mixed = self.kernel_time(lambda: self.step(MIXED_WINDOW))
        self.finish()
        return mixed - plain * (MIXED_WINDOW - 1) / MIXED_WINDOW


def measure(options: argparse.Namespace) -> dict[str, Any]:
    """One configuration's figures, in this process."""
    from vllm import LLM
    from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention

    tokens, steps = options.tokens, options.steps
    settings = {
        "dtype": "bfloat16",
        "mamba_ssm_cache_dtype": "float32",
        "skip_tokenizer_init": True,
        "max_model_len": tokens + steps + 64,
        "max_num_seqs": max(options.batches) + 1,
        "max_num_batched_tokens": 2 * tokens,
        "kv_cache_memory_bytes": 8 << 30,
    }
    start = time.perf_counter()
    llm = LLM(options.model, **settings | CONFIGURATIONS[options.only] | options.engine_options)
    whole = {"Start-up": 1e6 * (time.perf_counter() - start)}
    kernels: dict[str, float] = {}
    modules = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    layer = next(each for each in modules if isinstance(each, GatedDeltaNetAttention))
    if type(layer).__module__.startswith("gated_delta.") != options.only.startswith(OURS):
        sys.exit(f"{options.only} runs {type(layer)}; is gated-delta installed?")

    engine = Engine(llm, options.repeats)
    # The profiler comes last, since launches may stay slower after it.
    for table, timer, prompt in (
        (whole, engine.wall_time, f"First token of {tokens:,}"),
        (kernels, engine.batch_kernel_time, f"A prompt of {tokens:,}"),
    ):
        table[prompt] = timer(1, tokens, 1)
        for batch in options.batches:
            first, all_tokens = (timer(batch, SHORT_PROMPT, new) for new in (1, 1 + steps))
            table[f"A decode step at batch {batch}"] = (all_tokens - first) / steps
    decodes = max(1, max(options.batches) // 4)
    mixed = [engine.mixed_kernel_time(decodes, tokens) for _ in range(3)]
    kernels[f"That prompt beside {decodes} decodes"] = statistics.median(mixed)

    engine.add(3, tokens // 2 + 1, steps, logprobs=0)  # three, so that a graph has padding
    samples = []
    for result in engine.finish():
        new, rows = list(result.outputs[0].token_ids), result.outputs[0].logprobs
        logprobs = [row[token].logprob for token, row in zip(new, rows, strict=True)]
        samples.append((result.prompt_token_ids + new, logprobs))
    return {
        "prefill": "" if options.only.startswith(OURS) else layer.gdn_prefill_backend,
        "whole": whole,
        "kernels": kernels,
        "profiles": engine.profiles,
        "samples": samples,
    }


def save_model(folder: str) -> None:
    import transformers

    torch.manual_seed(0)
    sizes: dict[str, Any] = QWEN3_5_0_8B
    config: Any = transformers.Qwen3_5TextConfig(**sizes)
    config.rope_parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    models: Any = transformers.AutoModelForCausalLM
    with torch.device(DEVICE):
        model = models.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):
            parameter.data.uniform_(-7, -2)  # Transformers' own would forget within a token.
    model.save_pretrained(folder)


@torch.no_grad()
def logprob_error(model: Any, samples: list[tuple[list[int], list[float]]]) -> float:
    """The largest, over the generated tokens, against Transformers."""
    errors = []
    for tokens, logprobs in samples:
        ids, new = torch.tensor([tokens], device=model.device), len(logprobs)
        expected = model(ids, logits_to_keep=new + 1).logits[0, :-1].log_softmax(-1)
        expected = expected.gather(1, ids[0, -new:, None])[:, 0]
        errors.append((expected.cpu() - torch.tensor(logprobs)).abs().max())
    return float(torch.stack(errors).max())


def run_configurations(options: argparse.Namespace, folder: str) -> dict[str, Any]:
    results = {}
    for number, name in enumerate(options.configurations):
        path = Path(folder, f"{number}.json")
        child = ["--model", options.model, "--only", name, "--json", str(path)]
        environment = os.environ | OFFLINE | {"GDN_PLUGIN": str(int(name.startswith(OURS)))}
        subprocess.run([sys.executable, *sys.argv, *child], env=environment, stdout=sys.stderr)
        if path.exists():
            results[name] = json.loads(path.read_text())
        else:
            print(f"{name} failed", file=sys.stderr)
    return results


def print_speed_up(row: Row) -> None:
    """Of our fastest configuration, on the fastest stock one."""
    ours = [time for name, time in row.microseconds.items() if name.startswith(OURS)]
    stock = [time for name, time in row.microseconds.items() if not name.startswith(OURS)]
    if ours and stock:
        print(f"{row.label}: {min(stock) / min(ours):.2f}x")


def report_results(options: argparse.Namespace, results: dict[str, Any]) -> None:
    import transformers

    report = Report(options.json, DEVICE)
    captions = {"whole": "The whole engine"}
    if DEVICE == "cuda":
        captions["kernels"] = "The Gated DeltaNet kernels"
    for table, title in captions.items():
        rows: dict[str, Row] = {}
        for name, result in results.items():
            for label, microseconds in result[table].items():
                row = rows.setdefault(label, Row(label))
                row.microseconds[name] = microseconds
                if result["prefill"]:
                    row.notes[name] = result["prefill"]
        caption = "Microseconds, for all layers. In brackets is the stock prefill back end."
        report.add(title, caption, rows.values(), mean=False)
        for row in rows.values():
            print_speed_up(row)

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model.to(DEVICE, torch.float32)
    for name, result in results.items():
        print(f"{name}: log-probabilities within {logprob_error(model, result['samples']):.2g}")
        for kernel in sorted(set().union(*result["profiles"])):
            print(
                f"    {'counted' if LAYER_KERNELS.search(kernel) else 'left out':8} {kernel:.140}"
            )


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--model", help="a folder with another model")
    parser.add_argument("--tokens", type=int, default=2048, help="in the long prompt")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 128])
    parser.add_argument("--steps", type=int, default=64, help="of decoding")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--configurations", nargs="+", choices=CONFIGURATIONS, default=list(CONFIGURATIONS)
    )
    parser.add_argument(
        "--engine-options", type=json.loads, default={}, help="a JSON object, for every vllm.LLM"
    )
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        options.json.write_text(json.dumps(measure(options)))
        return
    with tempfile.TemporaryDirectory() as folder:
        if options.model is None:
            options.model = folder
            save_model(folder)
        results = run_configurations(options, folder)
        report_results(options, results)
    if OURS in options.configurations and OURS not in results:
        sys.exit("vLLM did not run with the plugin")


if __name__ == "__main__":
    main()
