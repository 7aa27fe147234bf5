"""These tests read OpenAI's worked answers to GSM8K from the folder `shared/data` above the repository."""

import json
import os
from pathlib import Path

import pytest

from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.messages import Row
from tests.workers.rewards.in_process import Scorer
from tests.workers.rewards.rig import request, totals


@pytest.fixture(scope="module")
def worked_answers():
    folders = [parent / "shared" / "data" for parent in Path(__file__).parents]
    if given := os.environ.get("PACELINE_TEST_DATA"):
        folders = [Path(given)]
    folder = next((each / "gsm8k" for each in folders if (each / "gsm8k").is_dir()), None)
    if folder is None:
        pytest.skip("needs gsm8k/ in ../shared/data, or in the folder that PACELINE_TEST_DATA names")
    lines = [
        line for name in ("train", "test") for line in (folder / f"{name}.jsonl").read_bytes().splitlines()
    ]
    assert len(lines) == 8792
    return [json.loads(line)["answer"] for line in lines]


@pytest.mark.parametrize(
    ("name", "every"),
    [
        *((name, 10) for name in ("numeric", "by_source")),
        *(pytest.param(name, 1, marks=pytest.mark.full) for name in ("numeric", "by_source", "math")),
    ],
)
def test_each_scores_1_against_itself_and_0_with_another_final_number(worked_answers, name, every):
    scorer = Scorer([RewardSpec(name=name)])
    for worked in worked_answers[::every]:
        working, _, final = worked.rpartition("#### ")
        number = int(final.replace(",", ""))
        completions = request(worked, f"{working}#### {number + 1:,}", f"{working}#### {-number or 1}")
        for answer in (worked, str(number)):  # verl keeps the number alone.
            row = Row(prompt="?", answer=answer, columns={"data_source": "openai/gsm8k"})
            assert totals(scorer.score(completions.model_copy(update={"row": row}))) == [1, 0, 0], worked
