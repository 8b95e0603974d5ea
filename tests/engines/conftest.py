"""`make test-engines` runs each engine's tests in a process of its own, on the CPU.

Those in gpu/ need GDN_ENGINE_DEVICE=cuda. With GDN_PLUGIN=0 they show vLLM's own errors.
"""

import os
import sys
import tempfile
from pathlib import Path

import tomllib

HERE = Path(__file__).parent
ON_GPU = os.environ.get("GDN_ENGINE_DEVICE") == "cuda"
scratch = tempfile.TemporaryDirectory()

# Before any engine is imported. Every socket is on loopback, and nothing is reported or fetched.
os.environ.update(
    OMP_NUM_THREADS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    SGLANG_HOST_IP="127.0.0.1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CACHE_ROOT=scratch.name,
    VLLM_CONFIG_ROOT=scratch.name,
)
if ON_GPU:
    os.environ.setdefault("GDN_PLUGIN", "1")
else:
    os.environ.update(
        GDN_PLUGIN="1",
        CUDA_VISIBLE_DEVICES="",
        TRITON_INTERPRET="1",
        VLLM_TARGET_DEVICE="cpu",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
    )


def declare_entry_points():
    """The package is in a build folder, so this writes the metadata that pip would install."""
    groups = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())
    groups = groups["project"]["entry-points"]
    if not ON_GPU:
        groups["vllm.general_plugins"]["cpu_attention"] = "vllm_on_cpu:install"
    folder = Path(scratch.name, "gated_delta-0.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text("Name: gated-delta\nVersion: 0\n")
    with (folder / "entry_points.txt").open("w") as file:
        for group, entries in groups.items():
            print(f"[{group}]", *map("=".join, entries.items()), sep="\n", file=file)
    sys.path.append(scratch.name)
    paths = os.environ.get("PYTHONPATH"), scratch.name, str(HERE)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


declare_entry_points()
