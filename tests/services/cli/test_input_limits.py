"""Small files that stand for huge ones, given to the real command under caps on memory, time and disk."""

import gzip
import os
import random
import resource
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from paceline.protocol.config.data import SourceSpec
from paceline.services.data.rows.store import RowStore

JOB = "model: ./absent\ndata: {train: rows.jsonl.gz}\nreward: exact\n"
CAPS = {resource.RLIMIT_DATA: 10**9, resource.RLIMIT_CPU: 30, resource.RLIMIT_FSIZE: 2**27}


def cap_resources():
    for kind, cap in CAPS.items():
        resource.setrlimit(kind, (cap, cap))


@pytest.fixture
def refusal(tmp_path):
    """Returns the error. Thread pools and Arrow's allocator would reserve memory that is never used."""
    variables = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

    def refusal(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "paceline", *map(str, arguments)],
            env=os.environ | variables | {"COLUMNS": "500", "TMPDIR": str(tmp_path)},
            preexec_fn=cap_resources,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert done.returncode == 2, done.stderr[-2000:]
        return done.stderr

    return refusal


def aliased(characters):
    return f"[&a {'x' * characters},{'*a,' * 19_000}]"


def ordinary_rows(packed_bytes):
    draw = random.Random(0)
    return b"".join(
        b'{"prompt": "%s"}\n' % draw.randbytes(500).hex().encode() for _ in range(packed_bytes // 550)
    )


def bomb(row, mebibytes):
    """A gzip file may hold many members, so one is packed and repeated."""
    return gzip.compress(row * (2**20 // len(row))) * mebibytes


def test_a_job_file_with_a_string_aliased_19000_times(refusal, tmp_path):
    (job := tmp_path / "job.yaml").write_text(f"{JOB}show_columns: {aliased(200_000)}")
    assert "with each alias written out, is longer than a job file may be" in refusal("run", job)


def test_the_same_in_an_override(refusal, tmp_path):
    (job := tmp_path / "job.yaml").write_text(JOB)
    message = refusal("run", job, f"show_columns={aliased(70_000)}")
    assert "override 'show_columns', with each alias written out, is longer" in message
    assert len(message) < 500


def test_a_gzip_that_turns_into_a_bomb_after_256_kib(refusal, tmp_path):
    (job := tmp_path / "job.yaml").write_text(JOB)
    row = b'{"prompt": "%s"}\n' % (b"a" * 10_000)
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(ordinary_rows(300_000)) + bomb(row, 4000))
    assert "rows.jsonl.gz unpacks to over 256 times its size" in refusal("check", job)


def test_a_bomb_of_short_rows_beyond_what_is_checked_at_first(refusal, tmp_path):
    head = gzip.compress(ordinary_rows(2**20), 1) * 10
    (path := tmp_path / "rows.jsonl.gz").write_bytes(head + bomb(b'{"text":"a"}\n', 60))
    assert "unpacks to over 256 times its size" in refusal("data", path)


def test_many_small_bombs_in_a_folder(refusal, tmp_path):
    for number in range(100):
        (tmp_path / f"{number}.jsonl.gz").write_bytes(bomb(b'{"text": "%s"}\n' % (b"a" * 100_000), 60))
    assert "unpacks to over 256 times its size" in refusal("data", tmp_path)


def repeated(text, times):
    return pyarrow.DictionaryArray.from_arrays(np.zeros(times, np.int8), [text])


def conversations(text, rows, turns):
    parts = [repeated("user", rows * turns), repeated(text, rows * turns)]
    flat = pyarrow.StructArray.from_arrays(parts, ["role", "content"])
    return pyarrow.ListArray.from_arrays(np.arange(rows + 1) * turns, flat)


PARQUET_BOMBS = {
    "a long value in every row": lambda: repeated("a" * 2**22, 10_000),
    "a short value in every row": lambda: repeated("a" * 50_000, 200_000),
    "millions of rows": lambda: repeated("a", 20_000_000),
    "a long value in every turn": lambda: conversations("a" * 2**20, 2000, 4),
    "one row of many turns": lambda: conversations("a" * 2**20, 1, 5000),
    "one huge value": lambda: pyarrow.array(["a" * 2**27]),
}


@pytest.mark.parametrize("kind", PARQUET_BOMBS)
def test_a_parquet_bomb(refusal, tmp_path, kind):
    table, path = pyarrow.table({"prompt": PARQUET_BOMBS[kind]()}), tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(
        table, path, compression="zstd", store_schema=False, dictionary_pagesize_limit=2**24
    )
    assert path.stat().st_size < 100_000
    message = refusal("data", path)
    assert "unpacks to over 1,024 times its size" in message or "a row may unpack to" in message


def test_repetitive_rows_past_the_spare_64_mib_are_still_read(tmp_path):
    draw, system = random.Random(0), "Think step by step. " * 500
    rows = "".join(f'{{"prompt": "{system}{draw.randbytes(50).hex()}"}}\n' for _ in range(100))
    (path := tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(rows.encode()) * 100)
    assert len(RowStore([SourceSpec(path=str(path))], None, chat=False)) == 10_000
