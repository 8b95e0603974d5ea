"""Times the portable back end on part of a GPU, as green contexts give it, with and without cuts.

python bench/multiprocessors.py --counts 16 48 108
"""

import functools
from typing import Any, cast

import torch

import batches
import clock
import contenders
import prefill
import training
from batches import Batch
from report import Report, Row, command_line

BATCHES = [
    Batch(16, 32, [1024] * 8),
    Batch(16, 32, [8192]),
    Batch(16, 32, batches.RAGGED),
    Batch(2, 8, [32768]),
]


def compare(batch: Batch, backend: str, device: str) -> Row:
    x = batch.arguments(device)
    expected = batches.expected_start(x)
    upstream = [torch.randn_like(x[name]) for name in ("v", "initial_state")]
    row = Row(batch.label)
    for suffix, is_uncut in (("", False), (", uncut", True)):
        call = contenders.ours(x | {"batch_invariant": is_uncut}, backend)
        step = functools.partial(training.gradients, call, upstream)
        row.errors[f"Prefill{suffix}"] = batches.relative_error(call()[0], expected)
        row.microseconds[f"Prefill{suffix}"] = clock.eager_device_time(call)
        row.microseconds[f"Training{suffix}"] = clock.eager_device_time(step)
    return row


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[16, 48, 108])
    args = parser.parse_args()
    report = Report(args.json)
    # Autograd's own threads would not have the context.
    with torch.autograd.set_multithreading_enabled(False):
        for count in args.counts:
            green = cast(Any, torch.cuda).GreenContext.create(num_sms=count, device_id=0)
            green.set_context()
            rows = (compare(batch, "portable", "cuda") for batch in BATCHES)
            report.add(f"{count} multiprocessors", prefill.CAPTION, rows)
            green.pop_context()


if __name__ == "__main__":
    main()
