"""Fixtures that run a test on each back end or device. `-m gpu` selects the CUDA cases."""

from typing import NamedTuple

import pytest
import torch


class Target(NamedTuple):
    device: str
    backend: str


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture
def compile_once():
    """Compiles a function whole and for dynamic shapes. Having to compile it again is an error."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield lambda function, backend="aot_eager": torch.compile(
            function, fullgraph=True, dynamic=True, backend=backend
        )


def _on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


def _target(backend):
    if backend == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the hopper back end needs compute capability 9.0")
    return Target("cpu" if backend == "cpu" else "cuda", backend)


@pytest.fixture(scope="session", params=["cpu", _on_gpu("portable"), _on_gpu("hopper")])
def target(request):
    """Each back end, forced."""
    return _target(request.param)


@pytest.fixture(scope="session", params=[_on_gpu("portable"), _on_gpu("hopper")])
def cuda_target(request):
    """Each CUDA back end, forced."""
    return _target(request.param)


@pytest.fixture(scope="session", params=["cpu", _on_gpu("cuda")])
def device(request):
    """Each kind of device, for inputs that not every back end takes."""
    return request.param
