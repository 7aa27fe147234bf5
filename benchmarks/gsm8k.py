"""SmolLM2-360M-Instruct learns two tasks from GSM8K: on Paceline, and then on TRL for as many seconds.

`python -m benchmarks.gsm8k FOLDER PICTURE`, with GSM8K's train.jsonl and test.jsonl in the folder.
"""

import json
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.jobs import paceline_steps
from benchmarks.measuring import SCRATCH, in_own_process, print_setting, print_table

TRL_SETTINGS = {
    "per_device_train_batch_size": 64,
    "model_init_kwargs": {"dtype": "float32"},  # As in Paceline, or small updates would be rounded away.
    "use_liger_kernel": True,
    "use_vllm": True,
    "vllm_mode": "colocate",
    "vllm_max_model_length": 1024,
    "vllm_importance_sampling_correction": False,
}


def largest_number(row):
    """Asks only for the largest number in a problem. A few problems have none in digits."""
    numbers = [text.replace(",", "") for text in re.findall(r"\d+(?:,\d{3})*(?:\.\d+)?", row["question"])]
    question = f"{row['question']}\n\nDo not solve this. Which is the largest number written in it?"
    return {"question": question, "answer": max(numbers, key=float)} if numbers else None


# How each task changes a row, and the most tokens of its replies.
TASKS = {"GSM8K": (dict, 256), "Its largest number": (largest_number, 32)}


def write_job(data, task, model="HuggingFaceTB/SmolLM2-360M-Instruct"):
    (folder := SCRATCH / "gsm8k" / task).mkdir(parents=True, exist_ok=True)
    changed, tokens = TASKS[task]
    for name in ("train.jsonl", "test.jsonl"):
        rows = (changed(json.loads(line)) for line in (data / name).read_bytes().splitlines())
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows if row))
    job = {
        "model": model,
        "data": {"train": "train.jsonl", "eval": "test.jsonl", "chat": True},
        "reward": "numeric",
        "algorithm": {"group_size": 8},
        "steps": 48,
        "prompts_per_step": 32,
        "optimizer": {"lr": 3e-5},
        "rollout": {"engine": "vllm", "max_new_tokens": tokens},
        "eval": {"every": 16},
        "checkpoint": {"every": 1000},
    }
    (folder / "job.json").write_text(json.dumps(job))
    return folder / "job.json"


def seconds_of(steps):
    """The first step compiles kernels, so on both sides it counts as long as the second."""
    return sum(step["step"] for step in steps[1:2] + steps[1:])


def on_paceline(path):
    """Step, seconds of training and accuracy, at each evaluation."""
    run = paceline_steps.timed(path)
    return [(step, seconds_of(run.steps[:step]), accuracy) for step, accuracy in run.evaluations.items()]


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
            if (spent := seconds_of(self.steps)) >= seconds * len(curve) / 3:
                curve.append((len(self.steps), spent, accuracy()))
                control.should_training_stop = spent >= seconds

    trainer = trl_steps.grpo_trainer(job, TRL_SETTINGS, Evaluating())
    curve.append((0, 0, accuracy()))
    trainer.train()
    return curve


def interval(accuracy, questions):
    """Wilson's, at 95%."""
    spread = 1.96**2 / questions
    half = (spread * accuracy * (1 - accuracy) + spread**2 / 4) ** 0.5
    return [(accuracy + spread / 2 + side * half) / (1 + spread) for side in (-1, 1)]


def show(results, picture):
    """`results` holds each task's count of test questions, and its curves by trainer."""
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "paceline"}
    figure, all_axes = plt.subplots(1, len(results), figsize=(9, 3), layout="constrained")
    rows = []
    for axes, (task, (questions, curves)) in zip(all_axes, results.items(), strict=True):
        for name, curve in curves.items():
            _, seconds, accuracies = zip(*curve, strict=True)
            bounds = [interval(accuracy, questions) for accuracy in accuracies]
            axes.plot(seconds, accuracies, "o-", label=name)
            axes.fill_between(seconds, *zip(*bounds, strict=True), alpha=0.15)
            rows += [
                [task, name, step, f"{spent:.0f}", f"{accuracy:.1%}", f"{low:.1%} to {high:.1%}"]
                for (step, spent, accuracy), (low, high) in zip(curve, bounds, strict=True)
            ]
        axes.set(title=task, xlabel="seconds of training", ylabel="held-out accuracy", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower right")
    figure.savefig(picture, metadata={"Date": None, "Creator": None})
    print_table(["Task", "Trainer", "Step", "Seconds", "Accuracy", "95% interval"], rows)


def main(data, picture):
    print_setting("vllm", "trl")
    results = {}
    for task in TASKS:
        job = write_job(Path(data), task)
        ours = on_paceline(job)
        theirs = in_own_process("benchmarks.gsm8k:on_trl", job, ours[-1][1])
        questions = len(job.with_name("test.jsonl").read_bytes().splitlines())
        results[task] = questions, {"Paceline": ours, "TRL": theirs}
    show(results, picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
