"""A case's job file and rows, which Paceline and its peer both read."""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import AutoTokenizer

from benchmarks.jobs.cases import PRETRAINED
from benchmarks.random_models import prepared_model
from benchmarks.workloads import DEVICE, GROUP_SIZE, SCRATCH
from paceline.protocol.config.job_file import dump_job, load_job
from paceline.services.cli.main import QUICKSTART

ROWS = "rows.jsonl"
_WORDS = 4096


def warm_up_steps(job):
    """With overlap, step 1 also samples for the next ones. Pacing takes as many steps again to settle."""
    batches = 1 + job.rollout.max_staleness
    return 2 * batches if batches > 2 else batches


def write_job(case):
    SCRATCH.mkdir(exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix="job-", dir=SCRATCH), "job.yaml")
    keys = [f"device={DEVICE}", *(["gpus=1"] if DEVICE == "cuda" else []), *case.keys]
    if case.workload is None:
        without_evaluations = [] if case.work == "check" else ["data.eval=[]", "eval={}"]
        job = _loaded(QUICKSTART, [*without_evaluations, *keys])
    else:
        path.write_text(json.dumps(_job_keys(case)))
        job = _loaded(path, keys)
        if job.algorithm.is_online:
            rows = _prompts(case, _writer(job.model), job.prompts_per_step * (job.steps + 1), path.parent)
        else:
            rows = _offline_rows(case, _writer(job.model))
        path.with_name(ROWS).write_text("".join(json.dumps(row) + "\n" for row in rows))
    path.write_text(dump_job(job))
    return path


def _loaded(path, keys):
    """Unless `keys` give the steps, the warm-up is followed by two for each rollout batch in flight."""
    job = load_job(path, keys)
    job = load_job(path, [f"steps={warm_up_steps(job) + 2 * (1 + job.rollout.max_staleness)}", *keys])
    if 1 < job.steps <= warm_up_steps(job):
        raise ValueError(f"steps={job.steps} leaves none to time after a warm-up of {warm_up_steps(job)}")
    return job


def _job_keys(case):
    model, workload, algorithm = case.model, case.workload, {"name": case.algorithm}
    if model != PRETRAINED:
        model = str(prepared_model(model, workload if case.is_online else None, miniature=case.miniature))
    job = {"model": model, "data": {"train": ROWS}, "prompts_per_step": workload.prompts}
    if case.teacher:
        algorithm["teacher"] = str(prepared_model(case.teacher, miniature=case.miniature))
    if case.is_online:
        algorithm["group_size"] = GROUP_SIZE
        job["reward"] = f"{Path(__file__).parents[1] / 'rewards.py'}:parity"
        job["rollout"] = {"max_new_tokens": workload.cap}
    return job | {"algorithm": algorithm}


def _writer(model):
    """Returns a function that writes a random text of so many tokens."""
    tokenizer, random = AutoTokenizer.from_pretrained(model), np.random.default_rng(0)
    pieces = tokenizer.batch_decode([[token] for token in range(min(_WORDS, len(tokenizer)))])
    words = [f" {piece.strip()}" for piece in pieces if piece.strip().isalnum()]
    words = np.array([word for word in words if len(tokenizer.tokenize(word)) == 1])
    return lambda tokens: "".join(random.choice(words, tokens))


def _prompts(case, text, count, folder):
    random = np.random.default_rng(0)
    for number in range(count):
        row = {"prompt": text(case.workload.prompt_tokens)}
        if side := case.image_side:
            image = folder / f"{number}.jpg"
            Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)).save(image)
            row = {"prompt": [{"role": "user", "content": row["prompt"]}], "image": str(image), "answer": ""}
        yield row


def _offline_rows(case, text):
    """They fill exactly one step, so both sides do the same work in every step, however they shuffle."""
    for number, lengths in enumerate(case.workload.lengths()):
        prompt, first, second = map(text, (case.workload.prompt_tokens, *lengths[:2]))
        if case.algorithm in ("dpo", "reward_model"):
            yield {"prompt": prompt, "chosen": first, "rejected": second}
        elif case.algorithm == "kto":
            yield {"prompt": prompt, "completion": first, "label": number % 2 == 0}
        else:
            yield {"prompt": prompt, "completion": first}
