"""Rows that hold a completion to be scored."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from paceline.protocol.config.data import DataSource
from paceline.protocol.errors import BadInput, mapping_hint
from paceline.protocol.messages import Row
from paceline.services.data.readers.columns import as_text, get_column, take_column
from paceline.services.data.readers.sources import read_sources
from paceline.services.data.rows.conventions import standardise
from paceline.services.data.rows.prompt_rows import row_fields, to_row, unprompted_row
from paceline.services.data.rows.turns import checked_turns


class CompletionRow(NamedTuple):
    where: str
    row: Row  # without the fields below
    completion: str
    ids: list[int] | None
    truncated: bool
    turns: list[dict[str, Any]] | None


def read_completions(source: DataSource, *, chat: bool = False) -> Iterator[CompletionRow]:
    for where, row in _rows(source):
        columns, turns = dict(row.columns), None
        completion, ids, truncated = (
            take_column(columns, name, where) for name in ("completion", "completion_ids", "truncated")
        )
        if completion is None:
            raise BadInput(
                f"{where}: no value for 'completion' (the columns are: {', '.join(columns):.200}); "
                + mapping_hint("completion")
            )
        if isinstance(completion, list | dict):
            turns = checked_turns(completion, f"{where}: a completion")
            completion = next((turn["content"] for turn in turns[::-1] if turn["role"] == "assistant"), "")
        if ids is not None and not (isinstance(ids, list) and all(isinstance(each, int) for each in ids)):
            raise BadInput(f"{where}: 'completion_ids' is a list of integers, not {ids!r:.60}")
        row = row.model_copy(update={"columns": columns, "chat": chat or row.chat})
        is_cut = str(truncated).lower() in ("true", "1")
        yield CompletionRow(where, row, as_text(completion, where) or "", ids, is_cut, turns)


def tokenized(given: Iterator[CompletionRow], model: str) -> Iterator[CompletionRow]:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False, mistral_format=False)
    except (OSError, ValueError) as error:
        raise BadInput(f"--tokenizer: cannot load '{model}': {str(error).splitlines()[0]}") from None
    for each in given:
        if each.ids is None:
            each = each._replace(ids=tokenizer.encode(each.completion, add_special_tokens=False))
        yield each


def _rows(source: DataSource) -> Iterator[tuple[str, Row]]:
    """Reads rows as a job does, but the prompt may be absent."""
    for where, record in read_sources([source]):
        standardise(record, None, where)
        has_prompt = any(get_column(record, name, where) is not None for name in ("prompt", "question"))
        yield where, to_row(*row_fields(record, where)) if has_prompt else unprompted_row(record, where)
