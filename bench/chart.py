"""Draws the prefill table that `prefill.py --json` saved.

python bench/chart.py prefill.json docs/prefill.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

STYLES = {  # column: legend entry, colour, marker
    "gated_delta": ("gated-delta", "#0072B2", "o"),
    "portable": ("gated-delta, portable", "#56B4E9", "h"),
    "flashinfer": ("FlashInfer", "#D55E00", "s"),
    "flash_qla": ("FlashQLA", "#009E73", "D"),
    "cudnn": ("cuDNN", "#CC79A7", "v"),
    "fla": ("FLA", "#E69F00", "^"),
}


def draw(results: Path, picture: Path) -> None:
    """One line for each batch, on which each library's time is a multiple of the copy floor."""
    saved = json.loads(results.read_text())
    rows = saved["tables"]["prefill"]
    figure = Figure(figsize=(9, 1.6 + 0.33 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for column, (name, colour, marker) in STYLES.items():
        ratios = {
            y: row["microseconds"][column] / row["floor"]
            for y, row in enumerate(rows)
            if column in row["microseconds"]
        }
        if ratios:
            xs, ys = list(ratios.values()), list(ratios)
            axes.plot(xs, ys, marker, color=colour, label=name, markersize=7)
    axes.axvline(1, color="0.3", linewidth=1)
    axes.set_xscale("log")
    ticks = [tick for tick in (1, 2, 3, 5, 10, 20, 50, 100) if tick <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("Time over that of copying the same bytes (lower is better)")
    axes.set_yticks(range(len(rows)), [row["label"] for row in rows])
    axes.invert_yaxis()
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Prefill in bfloat16, {saved['device']}", loc="left")
    figure.legend(loc="outside lower center", ncols=len(STYLES), frameon=False)
    # A fixed salt and no date: the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "gated-delta", "svg.fonttype": "none"}):
        figure.savefig(picture, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    draw(args.results, args.picture)


if __name__ == "__main__":
    main()
