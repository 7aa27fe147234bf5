"""`by_source` with users' own functions."""

import pytest

from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import RewardRequest, Row
from paceline.services.plan.rewards import check_rows
from tests.workers.rewards.in_process import Scorer

SOURCE = """
def verl(data_source, solution_str, ground_truth): return 10 / int(solution_str)
async def trl(completions, level, **others): return [len(completions) + level[0]] * len(completions)
"""


@pytest.fixture
def scorer(tmp_path):
    (file := tmp_path / "mine.py").write_text(SOURCE)
    sources = {"a": f"{file}:verl", "b": f"{file}:trl", "c": "exact"}
    return Scorer([RewardSpec(name="by_source", options={"sources": sources})])


@pytest.mark.parametrize(("source", "totals"), [("a", [2, None]), ("b", [5, 5]), ("c", [1, 0])])
def test_each_source_gets_its_function_in_its_own_convention(scorer, source, totals):
    row = Row(prompt="?", answer="5", columns={"data_source": source, "level": 3})
    request = RewardRequest(row=row, completions=["5", "0"], completion_ids=[[1], [2]], truncated=[False] * 2)
    assert [each.total for each in scorer.score(request)] == totals


def test_a_row_needs_only_what_its_own_function_takes(scorer):
    check_rows(scorer.functions, [("row 1", Row(prompt="?", columns={"data_source": "b", "level": 1}))])
    with pytest.raises(BadInput, match="row 1: reward 'by_source' needs 'level'"):
        check_rows(scorer.functions, [("row 1", Row(prompt="?", columns={"data_source": "b"}))])
