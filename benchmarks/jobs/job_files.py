"""A case's job file and rows, which Paceline and its peer both read."""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.jobs.cases import PRETRAINED
from benchmarks.random_models import prepared_model
from benchmarks.workloads import CONFIG, DEVICE, GROUP_SIZE, SCRATCH
from paceline.protocol.config.job_file import dump_job, load_job
from paceline.services.cli.main import QUICKSTART

ROWS = "rows.jsonl"
_STEPS = 3  # The first is a warm-up.
_ONE_TOKEN_WORDS = ("river", "field", "road", "spring", "old", "rose", "along", "covered", "and", "the")


def write_job(case):
    SCRATCH.mkdir(exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix="job-", dir=SCRATCH), "job.yaml")
    keys = [f"steps={_STEPS}", f"device={DEVICE}", *(["gpus=1"] if DEVICE == "cuda" else []), *case.keys]
    if case.workload is None:
        without_evaluations = [] if case.work == "check" else ["data.eval=[]", "eval={}"]
        job = load_job(QUICKSTART, [*without_evaluations, *keys])
    else:
        path.write_text(json.dumps(_job_keys(case)))
        job = load_job(path, keys)
        if job.algorithm.is_online:
            rows = _prompts(case, job.prompts_per_step * (job.steps + 1), path.parent)
        else:
            rows = _offline_rows(case)
        path.with_name(ROWS).write_text("".join(json.dumps(row) + "\n" for row in rows))
    path.write_text(dump_job(job))
    return path


def _job_keys(case):
    workload, algorithm, is_online = (
        case.workload,
        {"name": case.algorithm},
        case.algorithm in ("grpo", "ppo"),
    )
    model = case.model
    if model != PRETRAINED:
        model = str(prepared_model(model, workload if is_online else None))
    job = {"model": model, "data": {"train": ROWS}, "prompts_per_step": workload.prompts}
    if case.teacher:
        algorithm["teacher"] = str(prepared_model(case.teacher))
    if is_online:
        algorithm["group_size"] = GROUP_SIZE
        job["reward"] = f"{Path(__file__).parents[1] / 'rewards.py'}:parity"
        job["rollout"] = {"max_new_tokens": workload.cap}
    return job | {"algorithm": algorithm}


def _text(case, random, tokens):
    if case.model == PRETRAINED:
        return "".join(f" {word}" for word in random.choice(_ONE_TOKEN_WORDS, tokens))
    return "".join(f" w{token}" for token in random.integers(1, CONFIG.vocab_size, tokens))


def _prompts(case, count, folder):
    random = np.random.default_rng(0)
    for number in range(count):
        row = {"prompt": _text(case, random, case.workload.prompt_tokens)}
        if side := case.image_side:
            image = folder / f"{number}.jpg"
            Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)).save(image)
            row = {"prompt": [{"role": "user", "content": row["prompt"]}], "image": str(image), "answer": ""}
        yield row


def _offline_rows(case):
    """They fill exactly one step, so both sides do the same work in every step, however they shuffle."""
    random = np.random.default_rng(0)
    for number, lengths in enumerate(case.workload.lengths()):
        prompt, first, second = (_text(case, random, n) for n in (case.workload.prompt_tokens, *lengths[:2]))
        if case.algorithm in ("dpo", "reward_model"):
            yield {"prompt": prompt, "chosen": first, "rejected": second}
        elif case.algorithm == "kto":
            yield {"prompt": prompt, "completion": first, "label": number % 2 == 0}
        else:
            yield {"prompt": prompt, "completion": first}
