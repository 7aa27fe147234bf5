"""Start-up time and memory for a million rows: `python -m benchmarks.rows [ROWS]`.

It times all that a job does with its data before it starts: reading, checking, bounding the lengths,
fingerprinting, and drawing one step. Imports and loading the tokenizer are left out.
"""

import csv
import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
from transformers import AutoTokenizer

from benchmarks.measuring import SCRATCH, in_own_process, print_setting, print_table
from paceline.protocol.config.job import JobSpec
from paceline.services.plan.data import encode_job_rows, read_job_rows

MODEL, CONTEXT, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 8192, 50_000
SENTENCE = "A farmer sells {} crates of pears on Monday and keeps the rest in the barn. "


def batches(count):
    """Word problems of about 240 characters, as GSM8K's are."""
    generator = random.Random(0)
    for first in range(0, count, BATCH):
        yield [
            {
                "prompt": SENTENCE.format(number) * generator.randint(1, 5) + "How many?",
                "answer": str(number % 1000),
            }
            for number in range(first, min(first + BATCH, count))
        ]


def as_verl(row):
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": row["prompt"]}],
        "reward_model": {"style": "rule", "ground_truth": row["answer"]},
        "extra_info": {"split": "train", "index": int(row["answer"])},
    }


def write(path, count):
    if path.suffix == ".parquet":
        shaped = as_verl if path.stem == "verl" else dict
        tables = [pyarrow.Table.from_pylist(list(map(shaped, rows))) for rows in batches(count)]
        pyarrow.parquet.write_table(pyarrow.concat_tables(tables), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "answer"])
            writer.writeheader()
            writer.writerows(row for rows in batches(count) for row in rows)
        else:
            file.writelines(json.dumps(row) + "\n" for rows in batches(count) for row in rows)


def resident_mib(field):
    """getrusage would report the peak of the process that started this one."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_SELF)[:2])


def start(path):
    job = JobSpec(model=MODEL, data={"train": path, "chat": True}, reward="numeric")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    before, cpu, started = resident_mib("VmRSS"), cpu_seconds(), time.perf_counter()
    train = encode_job_rows(job, read_job_rows(job), tokenizer, CONTEXT).train
    assert train.fingerprints.prompts
    assert all(len(train.prompts[draw.row].ids) for draw in train.draws(0, 0, job.prompts_per_step, 8))
    seconds, cpu = time.perf_counter() - started, cpu_seconds() - cpu
    return seconds, cpu, resident_mib("VmHWM") - before, resident_mib("VmRSS") - before


def main(count):
    SCRATCH.mkdir(exist_ok=True)
    files = {
        "JSONL": "rows.jsonl",
        "Parquet": "rows.parquet",
        "CSV": "rows.csv",
        "verl parquet": "verl.parquet",
    }
    lines = []
    for title, name in files.items():
        with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
            write(path := Path(folder, name), count)
            seconds, cpu, peak, kept = in_own_process("benchmarks.rows:start", str(path))
            size = path.stat().st_size / 2**20
        lines.append([title, f"{size:.0f}", f"{seconds:.1f}", f"{cpu:.1f}", f"{peak:.0f}", f"{kept:.0f}"])
    print_setting("pyarrow", "tokenizers")
    print_table([f"{count:,} rows", "File, MiB", "Seconds", "CPU seconds", "Peak, MiB", "Kept, MiB"], lines)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
