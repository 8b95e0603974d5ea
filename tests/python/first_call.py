"""A new process's first calls. Run by test_process.py: prints what it saw as JSON."""

import json
import os
import re
import sys
import time
from pathlib import Path

import gated_delta

# isort: split
import torch

from oracle import check, make_inputs, run


def main(device):
    torch.set_num_threads(1)
    x = make_inputs(device, T=200)
    threads = len(os.listdir("/proc/self/task"))
    check(**x)

    start = time.perf_counter()
    for T in range(1, 201):
        o, _ = run(**x | {name: x[name][:, :T] for name in ("q", "k", "v", "g", "beta")})
    o.cpu()
    seconds = time.perf_counter() - start

    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    return {
        "backend": gated_delta.plan(gated_delta.chunk_gated_delta_rule, **x).backend,
        "seconds_for_200_lengths": seconds,
        "new_threads": len(os.listdir("/proc/self/task")) - threads,
        "openmp_runtimes": sorted(path for path in mapped if re.search("/lib[gi]?omp", path)),
    }


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])))
