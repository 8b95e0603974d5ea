"""Times `chunk_kda` beside the installed peers, in bfloat16 with float32 gates.

python bench/channel_gates.py
python bench/channel_gates.py --tables slow --libraries gated_delta fla
"""

from collections.abc import Sequence

import batches
import clock
import contenders
import prefill
import training
from batches import Batch
from report import Report, Row, command_line

LIBRARIES = ["gated_delta", "portable", "cudnn", "fla"]
SCALAR = "portable, scalar gates"
BATCHES = [
    *(Batch(32, 32, lengths) for lengths in ([2048] * 8, [8192], batches.RAGGED, [1024])),
    *(Batch(12, 12, [length]) for length in (8192, 32768)),
]
SLOW = [batch._replace(lowest_bias=batches.SLOW_CHANNELS) for batch in BATCHES]
FAST = [batch._replace(lowest_bias=0) for batch in BATCHES]


def beside_scalar_gates(batch: Batch, libraries: Sequence[str], device: str, backend: str) -> Row:
    row = prefill.compare(batch, libraries, device)
    scalar = batch._replace(lowest_bias=None).arguments(device)
    row.microseconds[SCALAR] = clock.device_time(contenders.ours(scalar, backend))
    return row


def main() -> None:
    parser = command_line(__doc__)
    tables = ["slow", "fast", "training"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument(
        "--libraries", nargs="+", choices=LIBRARIES, default=contenders.installed(LIBRARIES)
    )
    args = parser.parse_args()
    rows = {
        "slow": (beside_scalar_gates(batch, args.libraries, "cuda", "portable") for batch in SLOW),
        "fast": (prefill.compare(batch, args.libraries, "cuda") for batch in FAST),
        "training": (training.compare(batch, args.libraries, "cuda") for batch in SLOW[:3]),
    }
    report = Report(args.json)
    for name in args.tables:
        caption = training.CAPTION if name == "training" else prefill.CAPTION
        report.add(name, caption, rows[name], peers=contenders.PEERS)


if __name__ == "__main__":
    main()
