"""Times a layer's whole decode step beside vLLM's and SGLang's Triton kernels.

    pip download --no-deps --dest wheels vllm==0.36.0 sglang==1.0.1
    python bench/decode_step.py wheels

The step is the convolution, the rule, the norm and any commit, on vLLM's pages, with 16/32 heads
and bfloat16 inputs. A time with a log is the mean over a full cycle of it, in which three of four
drafts are accepted. `engine` and `gated_delta` are each side's fastest combination. `floor` is a
device copy of the bytes that must move with a log, and `err` the worst relative RMS difference from
the engine in the outputs and the pools. The single calls follow, each beside its like.
"""

import argparse
import functools
import itertools
import math
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import clock
import gated_delta
from engine_kernels import Kernels

WINDOW = 16
ACCEPTED = 3
# A call takes its place in the log's cycle.
Call = Callable[[int], object]


class Case(NamedTuple):
    sequences: int
    tokens: int = 1
    state_dtype: torch.dtype = torch.float32
    heads: tuple[int, int] = (16, 32)
    head_size: int = 128

    @property
    def label(self) -> str:
        shape = f"{self.sequences}x{self.tokens} {str(self.state_dtype).removeprefix('torch.')}"
        return f"heads {self.heads[0]:2}/{self.heads[1]:2} {shape:14}"


CASES = [Case(1), Case(16), Case(128), Case(128, 1, torch.bfloat16), Case(4, 4), Case(32, 4)]


class Layer:
    """One layer's inputs and pools, and each side's calls on them."""

    conv_state: torch.Tensor

    def __init__(
        self, case: Case, kernels: Kernels, device: str = "cuda", interleaved: bool = False
    ) -> None:
        torch.manual_seed(0)
        N, T, _, (H, HV), K = self.case = case
        D = (2 * H + HV) * K
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        randn = functools.partial(torch.randn, device=device, dtype=dtype)
        self.integers = functools.partial(torch.as_tensor, device=device, dtype=torch.int32)
        self.kernels, self.drafts = kernels, T > 1
        self.x, z = randn(N * T, D + HV * K).split([D, HV * K], 1)
        self.z = z.unflatten(1, (HV, K))
        self.b, self.a = randn(N * T, 2 * HV).chunk(2, 1)
        self.A_log = torch.linspace(-6, 0, HV, device=device)
        self.dt_bias, self.conv_weight, self.norm_weight = randn(HV), randn(D, 4) / 2, randn(K)
        self.qkv, self.out = randn(N * T, D), randn(N * T, HV, K)
        self.slots = self.integers(torch.randperm(N) + 1)
        self.offsets = self.integers(range(0, N * T + 1, T))
        self.accepted = self.integers([ACCEPTED] * N)
        self.rows = self.integers(range(N))
        self._make_pages(dtype, device)
        if interleaved:  # the convolution's columns innermost
            self.conv_state = self.conv_state.mT.flatten(1).unflatten(1, (D, -1))
        self._make_cycle()
        # SGLang's records, [layer, row, draft, head, ...].
        shapes = ((HV, K), (HV, K), (HV,))
        self.records = [torch.zeros(1, N, T, *shape, device=device) for shape in shapes]

    def _make_pages(self, dtype: torch.dtype, device: str) -> None:
        N, T, state_dtype, (H, HV), K = self.case
        R = WINDOW + 1 + T if self.drafts else WINDOW
        shapes = [(2 + T, self.qkv.shape[1]), (HV, K, K), (HV, R, K), (H, R, K), (HV, R)]
        dtypes = [dtype, state_dtype, state_dtype, state_dtype, torch.float32]
        sizes = [math.prod(s) * each.itemsize for s, each in zip(shapes, dtypes, strict=True)]
        page = -(-sum(sizes) // 4096) * 4096
        self.pages = torch.zeros(N + 1, page, dtype=torch.uint8, device=device)
        parts = self.pages[:, : sum(sizes)].split(sizes, 1)
        inputs, self.state, self.updates, self.keys, self.gates = (
            part.view(each).unflatten(1, shape).normal_(0, K**-0.5)
            for part, each, shape in zip(parts, dtypes, shapes, strict=True)
        )
        self.conv_state = inputs.mT
        self.gates.abs_().neg_()
        if self.drafts:
            self.gates.copy_(self.gates.cumsum(2))

    def _make_cycle(self) -> None:
        """The log at each step of a cycle, with the sequences spread over it."""
        N = self.case.sequences
        lengths = range(ACCEPTED, WINDOW + 1, ACCEPTED) if self.drafts else range(WINDOW)
        self.cycle = []
        for step in range(len(lengths)):
            length = self.integers([lengths[(step + n) % len(lengths)] for n in range(N + 1)])
            log = gated_delta.StateLog(self.keys, self.updates, self.gates, length)
            if self.drafts:
                starts = torch.zeros_like(length)
                log = log._replace(starts=starts, window=WINDOW)
                self.cycle.append(log._replace(cursors_by_slot=True, summed_gates=True))
            else:
                flush = (length[:N] == WINDOW - 1).to(torch.int8)
                self.cycle.append(log._replace(lengths=length[:N], flush=flush))

    def moved_bytes(self) -> int:
        N, T = self.case.sequences, self.case.tokens
        committed = statistics.mean(log.lengths.float().mean().item() for log in self.cycle)
        record = sum(ring[0, :, 0].nbytes for ring in (self.keys, self.updates, self.gates))
        states = self.state[0].nbytes * (1 + 1 / len(self.cycle))
        window = self.conv_state[0, :, :3].nbytes + self.conv_state[0].nbytes
        tokens = self.qkv.nbytes + 2 * self.out.nbytes
        return int(N * (states + window + (committed + T) * record) + tokens)

    # The engines' calls. The rule reads qkv, which the convolution writes.

    def their_convolution(self, _: int, overlap: bool = False) -> None:
        drafts = (self.accepted, self.offsets, self.case.tokens) if self.drafts else ()
        self.kernels.convolution(
            *(self.x, self.conv_state, self.conv_weight, None, "silu", self.slots, *drafts),
            out=self.qkv,
            enable_pdl=overlap,
        )

    def _rule_inputs(self) -> tuple[Tensor, ...]:
        return self.qkv, self.a, self.b, self.A_log, self.dt_bias

    def their_rule(self, _: int) -> None:
        """vLLM's for one token. For drafts SGLang's, which writes records and no state."""
        T, (H, HV), K = self.case.tokens, self.case.heads, self.case.head_size
        if not self.drafts:
            inputs = (*self._rule_inputs(), K**-0.5, self.state)
            self.kernels.decode(*inputs, self.out[:, None], self.slots, True)
            return
        q, k, v = self.qkv.view(1, -1, 2 * H + HV, K).split([H, H, HV], 2)
        gates = (self.A_log, self.a, self.dt_bias, 1.0, 20.0)
        buffers = ("u_states_buffer", "k_states_buffer", "g_states_buffer")
        self.out = self.kernels.verify(
            *(*gates, q, k, v, self.b, self.state, self.slots, None, True, self.offsets),
            **{name: each[0] for name, each in zip(buffers, self.records, strict=True)},
            disable_state_update=True,
            intermediate_state_indices=self.rows,
            cache_steps=T,
        ).view_as(self.out)

    @functools.cached_property
    def _commit_indices(self) -> tuple[Tensor, ...]:
        """In the dtypes that spare the commit its conversions, which all layers share."""
        return self.slots.long(), self.rows.long(), self.accepted - 1

    def their_commit(self, _: int) -> None:
        self.kernels.commit(self.state[None], *self.records, *self._commit_indices)

    def their_deferred_rule(self, step: int) -> None:
        log, scale = self.cycle[step], self.case.head_size**-0.5
        pools = (self.state, self.updates, self.keys, self.gates)
        if self.drafts:
            self.kernels.deferred_verify(
                *(*self._rule_inputs(), *pools, log.starts, log.lengths),
                *(self.slots, self.offsets, self.out),
                max_query_len=self.case.tokens,
                logical_window=WINDOW,
                scale=scale,
            )
        else:
            self.kernels.deferred_decode(
                *(*self._rule_inputs(), scale, *pools, self.out[:, None]),
                *(self.slots, log.lengths, log.flush, True),
            )

    def their_norm(self, _: int) -> None:
        self.kernels.norm(self.out, self.z, self.norm_weight)

    def their_step(self, step: int, deferred: bool, overlap: bool = False) -> None:
        self.their_convolution(step, overlap)
        (self.their_deferred_rule if deferred else self.their_rule)(step)
        self.their_norm(step)
        if self.drafts and not deferred:
            self.their_commit(step)

    # Ours. Drafts are packed, and single tokens are a batch.

    def _batched(self, tensor: Tensor) -> Tensor:
        return tensor[None] if self.drafts else tensor[:, None]

    def _places(self) -> dict[str, Any]:
        return {"padding_slot": 0, "cu_seqlens": self.offsets if self.drafts else None}

    def _window(self) -> dict[str, Any]:
        accepted = self.accepted if self.drafts else None
        return {"rolling_window": True, "num_accepted_tokens": accepted}

    def _record_log(self, lengths: Tensor) -> gated_delta.StateLog:
        updates, keys, gates = (each[0].transpose(1, 2) for each in self.records)
        window = self.case.tokens
        return gated_delta.StateLog(keys, updates, gates, lengths, slots=self.rows, window=window)

    @functools.cached_property
    def _undeferred_log(self) -> gated_delta.StateLog | None:
        return self._record_log(torch.zeros_like(self.rows)) if self.drafts else None

    def our_convolution(self, _: int) -> None:
        gated_delta.causal_conv1d(
            self._batched(self.x),
            self.conv_weight,
            read_slots=self.slots,
            write_slots=self.slots,
            **self._places() | self._window(),
            activation="silu",
            initial_state=self.conv_state,
            out=self._batched(self.qkv),
        )

    def bound_rule(self, step: int, deferred: bool, whole: bool) -> Callable[[], object]:
        layer: dict[str, Any] = {"conv_state": self.conv_state, "conv_weight": self.conv_weight}
        layer |= {"norm_weight": self.norm_weight, "z": self._batched(self.z)}
        return functools.partial(
            gated_delta.decode_step,
            *map(self._batched, (self.x if whole else self.qkv, self.a, self.b)),
            **self._places() | (layer | self._window() if whole else {}),
            state=self.state,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            slots=self.slots,
            log=self.cycle[step] if deferred else self._undeferred_log,
            state_v_first=True,
            out=self._batched(self.out),
        )

    def our_rule(self, step: int, deferred: bool) -> None:
        self.bound_rule(step, deferred, whole=False)()

    def our_commit(self, _: int) -> None:
        log = self._record_log(self.accepted)
        gated_delta.fold_log(log, self.state, self.slots, state_v_first=True, padding_slot=0)

    def our_norm(self, _: int) -> None:
        gated_delta.gated_rms_norm(self.out, self.z, self.norm_weight, out=self.out)

    def our_step(self, step: int, deferred: bool) -> None:
        self.bound_rule(step, deferred, whole=True)()
        if self.drafts and not deferred:
            self.our_commit(step)

    def pairs(self) -> Iterator[tuple[str, Call, Call]]:
        """A name, the engine's call and ours, for each single call."""
        yield "convolution", self.their_convolution, self.our_convolution
        yield "rule", self.their_rule, functools.partial(self.our_rule, deferred=False)
        ours = functools.partial(self.our_rule, deferred=True)
        yield "deferred rule", self.their_deferred_rule, ours
        if self.drafts:
            yield "commit", self.their_commit, self.our_commit
        yield "norm", self.their_norm, self.our_norm

    def difference(self, theirs: Call, ours: Call) -> float:
        """The worst, with both calls starting from the same contents at the end of the cycle."""
        saved = [each.clone() for each in (self.pages, self.qkv, self.out)]
        results = []
        for call in (theirs, ours):
            call(len(self.cycle) - 1)
            written = (self.out, self.state, self.conv_state, self.keys, self.updates, self.gates)
            results.append([each.to(torch.float32, copy=True) for each in written])
            for tensor, contents in zip((self.pages, self.qkv, self.out), saved, strict=True):
                tensor.copy_(contents)
        errors = [(b - a).norm() / a.norm() for a, b in zip(*results, strict=True)]
        return torch.stack(errors).max().item()

    def time(self, call: Call) -> float:
        steps = itertools.cycle(range(len(self.cycle)))
        cycles = -(-WINDOW // len(self.cycle))
        return clock.device_time(lambda: call(next(steps)), repeats=cycles * len(self.cycle))


def step_calls(layer: Layer, deferred: bool) -> tuple[list[Call], Call]:
    """The engine's combinations, and ours."""
    theirs = functools.partial(layer.their_step, deferred=deferred)
    ours = functools.partial(layer.our_step, deferred=deferred)
    return [theirs, functools.partial(theirs, overlap=True)], ours


def measure(case: Case, kernels: Kernels) -> tuple[list[float], list[str]]:
    """Prints the whole step's row. Returns its three times, and the single calls' rows."""
    layer = Layer(case, kernels)
    theirs, ours, errors = [], [], []
    for deferred in (False, True):
        their_calls, our_call = step_calls(layer, deferred)
        errors.append(layer.difference(their_calls[0], our_call))
        theirs.append(min(map(layer.time, their_calls)))
        ours.append(layer.time(our_call))
    floor = clock.copy_floor(layer.moved_bytes())
    print(
        f"{case.label} floor {floor:6.1f} | engine {min(theirs):7.1f} us"
        f" | gated_delta {min(ours):7.1f} us err {max(errors):.4f}"
        f" | {min(theirs) / min(ours):.2f}x | undeferred {theirs[0]:.1f}, {ours[0]:.1f}"
        f" | deferred {theirs[1]:.1f}, {ours[1]:.1f}",
        flush=True,
    )
    other = Layer(case, kernels, interleaved=True)
    interleaved = ("interleaved", other.their_convolution, other.our_convolution)
    singles = [
        f"{case.label} {name:14} | engine {layer.time(their):7.1f} us"
        f" | gated_delta {layer.time(our):7.1f} us"
        for name, their, our in (interleaved, *layer.pairs())
    ]
    return [floor, min(theirs), min(ours)], singles


def compile_in_parallel(folder: Path) -> None:
    """Fills Triton's cache, with a process for each case."""
    command = [sys.executable, __file__, str(folder), "--only-compile"]
    with ThreadPoolExecutor(len(CASES)) as pool:
        pool.map(lambda case: subprocess.run([*command, str(case)]), range(len(CASES)))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wheels", type=Path, help="the folder that holds both engines' wheels")
    parser.add_argument("--only-compile", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    kernels = Kernels(options.wheels)
    if options.only_compile is not None:
        layer = Layer(CASES[options.only_compile], kernels)
        for deferred in (False, True):
            layer.their_step(0, deferred, overlap=deferred)
        Layer(layer.case, kernels, interleaved=True).their_convolution(0)
        return

    compile_in_parallel(options.wheels)
    print(torch.cuda.get_device_name(), "decode_step")
    times, singles = zip(*(measure(case, kernels) for case in CASES), strict=True)
    for name, column in zip(
        ("floor", "engine", "gated_delta"), zip(*times, strict=True), strict=True
    ):
        print(f"geomean {name:12} {statistics.geometric_mean(column):8.1f} us")
    print(*itertools.chain(*singles), sep="\n")
    layer = Layer(CASES[0], kernels)
    theirs = clock.host_time(lambda: layer.their_step(0, deferred=False))
    plain, logged = (clock.host_time(layer.bound_rule(0, each, True)) for each in (False, True))
    print(f"host time | engine {theirs:.1f} us | gated_delta {plain:.1f} us, {logged:.1f} deferred")


if __name__ == "__main__":
    main()
