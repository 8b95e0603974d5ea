"""How the benchmarks measure time, in microseconds, and memory."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]
# Does the untimed part of a sample, and returns the timed part.
Sample = Callable[[], Call]

_EVICTION_BYTES = 256 * 2**20  # several times the L2 cache of any GPU
_SAMPLES = 7


def wall_times(samples: Sequence[Sample], seconds: float, rounds: int = 3) -> list[float]:
    """The median time of each sample by the wall clock, over at least `seconds` and `rounds`.

    The samples take turns, so that they share the host's noise.
    """

    def timed(call: Call) -> float:
        began = time.perf_counter()
        call()
        return 1e6 * (time.perf_counter() - began)

    times: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(times) < rounds or time.perf_counter() < deadline:
        times.append([timed(sample()) for sample in samples])
    return [statistics.median(each) for each in zip(*times, strict=True)]


def wall_time(call: Call, seconds: float = 1.0) -> float:
    """The median time of a call that runs on the CPU. The median drops a cold first call."""
    return wall_times([lambda: call], seconds)[0]


def _graph_of(steps: list[Call], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for step in steps:
            step()
    return graph


def _time_on_stream(call: Call) -> float:
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    began.record()
    call()
    ended.record()
    ended.synchronize()
    return float(1000 * began.elapsed_time(ended))


def device_time(call: Call, repeats: int = 10) -> float:
    """The median time of `call` on the GPU, with nothing of its data in the L2 cache.

    One CUDA graph alternates evicting the cache and calling, and another only evicts. Their
    difference holds no host time.
    """
    evict = torch.empty(_EVICTION_BYTES, dtype=torch.uint8, device="cuda").zero_
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()  # Peers compile and tune in their first calls, which a graph cannot capture.
        call()
    loaded = _graph_of([evict, call] * repeats, stream)
    empty = _graph_of([evict] * repeats, stream)
    times = (
        _time_on_stream(loaded.replay) - _time_on_stream(empty.replay) for _ in range(_SAMPLES)
    )
    return statistics.median(times) / repeats


def eager_device_time(call: Call) -> float:
    """The same without a graph, which would run outside the current context.

    Evicting several times gives the host a start, so that the GPU does not wait for it.
    """
    evict = torch.empty(_EVICTION_BYTES, dtype=torch.uint8, device="cuda").zero_

    def sample() -> float:
        for _ in range(16):
            evict()
        return _time_on_stream(call)

    return statistics.median(sample() for _ in range(_SAMPLES))


def copy_floor(moved_bytes: int) -> float:
    """The time of one elementwise kernel that reads half of `moved_bytes` and writes the rest."""
    source = torch.randn(moved_bytes // 8, device="cuda")
    destination = torch.empty_like(source)
    return device_time(lambda: torch.neg(source, out=destination), repeats=20)


def host_time(call: Call, repeats: int = 50) -> float:
    """The median time for which an eager `call` holds the host, starting from an idle GPU."""

    def burst() -> None:
        for _ in range(repeats):
            call()

    def sample() -> Call:
        torch.cuda.synchronize()
        return burst

    return wall_times([sample], seconds=0, rounds=_SAMPLES)[0] / repeats


def peak_mib(call: Call) -> float:
    """The most GPU memory that `call` holds beyond what was held before it."""
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return (torch.cuda.max_memory_allocated() - held) / 2**20
