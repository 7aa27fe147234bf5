"""A row that is far too long is refused or dropped without being tokenized whole."""

import json
import re
import resource

import pytest

from paceline.protocol.config.data import DataSpec
from paceline.protocol.messages import Row
from paceline.services.data.prompts import PromptEncoder
from tests.services.cli.test_input_limits import CAPS, refusal  # noqa: F401
from tests.services.data.chat.templates import chat_of
from tests.services.data_files import encoded

LONG = "The river rose in spring, 12 of 30. " * 458_000


@pytest.mark.parametrize("settings", [{"reward": "exact"}, {"algorithm": "sft"}], ids=["grpo", "sft"])
def test_16_megabytes_are_refused_under_a_cap(refusal, tmp_path, tiny, settings, monkeypatch):  # noqa: F811
    # Importing torch and transformers reserves most of this.
    monkeypatch.setitem(CAPS, resource.RLIMIT_DATA, 15 * 10**8)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": LONG, "answer": "a"}))
    rollout = {"rollout": {"max_new_tokens": 8}} if "reward" in settings else {}
    (job := tmp_path / "job.yaml").write_text(
        json.dumps({"model": str(tiny()), "data": {"train": "rows.jsonl"}} | settings | rollout)
    )
    assert re.search(r"line 1: the \w+ has over [\d,]+ tokens", refusal("run", job))


def test_it_is_dropped_beside_short_rows_and_a_long_one_that_fits_is_whole():
    rows = [(f"line {n}", Row(prompt=text)) for n, text in enumerate(["a", LONG, "b", LONG[:300_000], "c"])]
    spec = DataSpec(train="unused", overlong="drop")
    kept = encoded(PromptEncoder(chat_of("smollm2"), spec, 300_000, None), rows)
    assert ([len(prompt.ids) for prompt in kept.prompts], kept.dropped) == ([1, 1, 300_000, 1], 1)
