"""Runs examples/grpo.py on three seeds, with `attach` and without, and draws its reward and gap."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

EXAMPLE = Path(__file__).parents[1] / "examples/grpo.py"
WAYS = {
    "float32": ("transformers in float32", "#d1730a"),
    "autocast": ("transformers, bfloat16 autocast", "#8b949e"),
    "attached": ("with attach", "#1f6feb"),
}
PANELS = {"reward": "mean reward", "mean_gap": "mean gap between trainer's and sampled logprobs"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    image = parser.parse_args().image
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    panels = dict(zip(PANELS, figure.subplots(1, 2), strict=True))
    for seed in range(3):
        for forward, (way, colour) in WAYS.items():
            command = sys.executable, str(EXAMPLE), f"--seed={seed}", f"--forward={forward}"
            table = subprocess.check_output(command, text=True)
            print(f"{way}, seed {seed}\n{table}", flush=True)
            steps = np.genfromtxt(table.splitlines(), names=True)
            for column, axes in panels.items():
                axes.plot(steps["step"], steps[column], color=colour, alpha=0.8, label=None if seed else way)
    for column, axes in panels.items():
        axes.set(title=PANELS[column], xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels["reward"].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "samebit"}):
        figure.savefig(image, metadata={"Date": None})


if __name__ == "__main__":
    main()
