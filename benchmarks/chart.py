"""Draws the JSON of `samebit bench` as bars, one panel per workload."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    rows = json.loads(arguments.figures.read_text())
    workloads = list(dict.fromkeys(row["workload"] for row in rows))

    figure = Figure(figsize=(1 + 2.2 * len(workloads), 1 + 0.4 * len(rows) / len(workloads)), layout="constrained")
    for workload, axes in zip(
        workloads, figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], strict=True
    ):
        own = [row for row in reversed(rows) if row["workload"] == workload]
        rates = [row.get("tokens_per_second", 0) for row in own]
        bars = axes.barh([row["server"] for row in own], rates, color=["#a0a7b0"] * (len(own) - 1) + ["#1f6feb"])
        axes.bar_label(bars, [f"{rate:,.0f}" if rate else "no result" for rate in rates], padding=3)
        axes.set(title=workload, xticks=[], xlim=(0, 1.4 * max(*rates, 1)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("tokens per second", fontsize="medium")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "samebit"}):
        figure.savefig(arguments.image, metadata={"Date": None})


if __name__ == "__main__":
    main()
