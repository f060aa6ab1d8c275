"""Draws the chart of docs/performance.md. It needs matplotlib.

    ferro-ep bench --json --sms 4,8,16 --layout compact,expert --memory shared,ordinary > runs.json
    python benches/chart.py runs.json docs/performance.svg

There is a panel for each call and layout, with the times of BF16 rows over the SM budget.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

LAYOUTS = {"compact": "compact", "expert": "expert-major"}
COLOURS = {"shared": "#2a6fbb", "ordinary": "#d9822b"}


def draw_panel(axes: Axes, runs: list[dict[str, Any]]) -> None:
    for memory, colour in COLOURS.items():
        points = sorted((run["sms"], run["us"]) for run in runs if run["memory"] == memory)
        if points:
            axes.plot(*zip(*points, strict=True), "o-", color=colour, label=f"{memory} rows")
    axes.axhline(runs[0]["floor_us"], color="#777777", linestyle="--", label="floor")
    budgets = sorted({run["sms"] for run in runs})
    axes.set_xscale("log", base=2)
    axes.set_xticks(budgets, [str(sms) for sms in budgets])
    axes.set_xlabel("SMs a rank")
    axes.set_title(f"{runs[0]['op'].capitalize()}, {LAYOUTS[runs[0]['layout']]}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Draws the output of `ferro-ep bench --json`.")
    parser.add_argument("runs", type=Path)
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()

    panels: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for run in map(json.loads, args.runs.read_text().splitlines()):
        if run["dtype"] == "bf16" and run["sms"] is not None:
            panels.setdefault((run["op"], run["layout"]), []).append(run)
    shapes = {
        (run["ranks"], run["tokens"], run["device"]) for runs in panels.values() for run in runs
    }
    if len(shapes) != 1:
        parser.error(f"{args.runs} has BF16 runs of {len(shapes)} shapes on GPUs; give it one")
    ranks, tokens, device = shapes.pop()

    # Text stays text, and equal figures give equal files.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ferro-ep"})
    figure, (row,) = plt.subplots(
        1, len(panels), figsize=(10, 3.2), sharey=True, squeeze=False, layout="constrained"
    )
    for axes, runs in zip(row, panels.values(), strict=True):
        draw_panel(axes, runs)
    row[0].set_ylabel("µs a call")
    row[0].set_ylim(bottom=0)
    row[0].legend(frameon=False)
    figure.suptitle(f"{tokens:,} BF16 tokens on each of {ranks} ranks, {device}", fontsize=11)
    figure.savefig(args.chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
