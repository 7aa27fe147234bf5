"""SmolLM2-360M-Instruct learns GSM8K on Paceline, and then on TRL for as many seconds.

`python -m benchmarks.gsm8k FOLDER PICTURE`, with GSM8K's train.jsonl and test.jsonl in the folder.
"""

import json
import sys
from itertools import accumulate
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.jobs import paceline_steps
from benchmarks.measuring import SCRATCH, in_own_process, print_setting, print_table

QUESTIONS = 1319
TRL_SETTINGS = {
    "per_device_train_batch_size": 64,
    "model_init_kwargs": {"dtype": "float32"},  # As in Paceline, or small updates would be rounded away.
    "use_liger_kernel": True,
    "use_vllm": True,
    "vllm_mode": "colocate",
    "vllm_max_model_length": 1024,
    "vllm_importance_sampling_correction": False,
}


def write_job(data, model="HuggingFaceTB/SmolLM2-360M-Instruct"):
    job = {
        "model": model,
        "data": {"train": f"{data}/train.jsonl", "eval": f"{data}/test.jsonl", "chat": True},
        "reward": "numeric",
        "algorithm": {"group_size": 8},
        "steps": 60,
        "prompts_per_step": 32,
        "optimizer": {"lr": 1e-5},
        "rollout": {"engine": "vllm", "max_new_tokens": 256},
        "eval": {"every": 20},
        "checkpoint": {"every": 1000},
    }
    SCRATCH.mkdir(exist_ok=True)
    (SCRATCH / "gsm8k.json").write_text(json.dumps(job))
    return SCRATCH / "gsm8k.json"


def on_paceline(path):
    """Step, seconds of training and accuracy, at each evaluation."""
    run = paceline_steps.timed(path)
    seconds = [0, *accumulate(step["step"] for step in run.steps)]
    return [(step, seconds[step], accuracy) for step, accuracy in run.evaluations.items()]


def on_trl(path, seconds):
    """The same. It is evaluated after the step that passes each third of `seconds`."""
    from vllm import SamplingParams

    from benchmarks.jobs import trl_steps
    from paceline.protocol.config.job_file import load_job
    from paceline.services.plan.data import read_job_rows

    job, curve = load_job(path, ["steps=10000"]), []
    held_out = trl_steps.as_dataset(job, read_job_rows(job).held_out)
    (function,) = trl_steps.load_rewards(job.reward, trl_steps.Context())
    prompts, answers = list(held_out["prompt"]), list(held_out["answer"])

    def accuracy():
        trainer.vllm_generation.sync_weights()
        greedy = SamplingParams(temperature=0, max_tokens=job.rollout.max_new_tokens)
        samples = [
            each.outputs[0] for each in trainer.vllm_generation.llm.generate(prompts, greedy, use_tqdm=False)
        ]
        texts, ids = [each.text for each in samples], [list(each.token_ids) for each in samples]
        return sum(trl_steps.scores_of(function, prompts, texts, ids, answers)) / len(prompts)

    class Evaluating(trl_steps.Clock):
        def on_step_end(self, _arguments, _state, control, **_):
            super().on_step_end()
            if (spent := sum(step["step"] for step in self.steps)) >= seconds * len(curve) / 3:
                curve.append((len(self.steps), spent, accuracy()))
                control.should_training_stop = spent >= seconds

    trainer = trl_steps.grpo_trainer(job, TRL_SETTINGS, Evaluating())
    curve.append((0, 0, accuracy()))
    trainer.train()
    return curve


def interval(accuracy):
    """Wilson's, at 95%."""
    spread = 1.96**2 / QUESTIONS
    half = (spread * accuracy * (1 - accuracy) + spread**2 / 4) ** 0.5
    return [(accuracy + spread / 2 + side * half) / (1 + spread) for side in (-1, 1)]


def show(curves, picture):

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "paceline"}
    figure, axes = plt.subplots(figsize=(5.5, 3), layout="constrained")
    rows = []
    for name, curve in curves.items():
        _, seconds, accuracies = zip(*curve, strict=True)
        axes.plot(seconds, accuracies, "o-", label=name)
        axes.fill_between(seconds, *zip(*map(interval, accuracies), strict=True), alpha=0.15)
        rows += [
            [name, step, f"{spent:.0f}", f"{accuracy:.1%}", "{:.1%} to {:.1%}".format(*interval(accuracy))]
            for step, spent, accuracy in curve
        ]
    axes.set(xlabel="seconds of training", ylabel="held-out accuracy", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(picture, metadata={"Date": None, "Creator": None})
    print_table(["Trainer", "Step", "Seconds", "Accuracy", "95% interval"], rows)


def main(data, picture):
    print_setting("vllm", "trl")
    job = write_job(Path(data).resolve())
    ours = on_paceline(job)
    show({"Paceline": ours, "TRL": in_own_process("benchmarks.gsm8k:on_trl", job, ours[-1][1])}, picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
