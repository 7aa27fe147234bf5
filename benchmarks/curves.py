"""Draws the held-out figure and the training figure of finished runs, side by side, as one SVG.

python -m benchmarks.curves docs/learning.svg examples/algorithms/runs/{grpo,ppo,dpo,distill}
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.measuring import print_table
from paceline.protocol.config.job_file import load_job
from paceline.protocol.records import EvalRecord, StepMetrics
from paceline.services.run.files import read_records
from paceline.services.run.folder import RunFolder

LABELS = {
    "reward_mean": "reward",
    "accuracy": "share of pairs ranked right",
    "divergence": "divergence, nats",
}


def held_out(record):
    figures = {"reward_mean": record.reward_mean, "loss": record.loss} | record.metrics
    return {name: figures[name] for name in (*LABELS, "nll") if figures.get(name) is not None}


def draw(axes, folder):
    job = load_job(folder.job)
    steps, evaluations = read_records(folder.metrics, StepMetrics), read_records(folder.evals, EvalRecord)
    first, last = held_out(evaluations[0]), held_out(evaluations[-1])
    name = "divergence" if job.teacher else next(iter(first))
    axes.plot([step.step for step in steps], [getattr(step, name) for step in steps], "0.7", label="training")
    axes.plot([e.step for e in evaluations], [held_out(e)[name] for e in evaluations], "o-", label="held out")
    axes.set(title=job.algorithm.name, xlabel="step", ylabel=LABELS[name], ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    return [[job.algorithm.name, key, f"{first[key]:.3f}", f"{last[key]:.3f}"] for key in first]


def main(picture, *runs):
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "paceline"}
    figure, panels = plt.subplots(
        1, len(runs), figsize=(3 * len(runs), 2.8), layout="constrained", squeeze=False
    )
    rows = [
        row for axes, run in zip(panels[0], runs, strict=True) for row in draw(axes, RunFolder(Path(run)))
    ]
    panels[0, 0].legend(frameon=False)
    figure.savefig(picture, metadata={"Date": None, "Creator": None})
    print_table(["Job", "Held out", "Before", "After"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
