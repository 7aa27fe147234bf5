"""From a job's sources to rows with a prompt and an answer."""

from collections.abc import Iterator, Sequence
from typing import Any

from protocol.data import Source
from protocol.errors import BadInput
from protocol.messages import Row
from services.data.columns import as_text, take_column
from services.data.conventions import standardise
from services.data.records import Record, plain_values
from services.data.sources import read_sources as read_sources
from services.data.turns import Turns, checked_turns

RowFields = tuple[str | Turns, str | None, dict[str, Any]]  # a `Row` that is cheap to make and to store


def read_rows(sources: Sequence[Source], *, held_out: bool = False) -> Iterator[tuple[str, Row]]:
    for where, record in read_sources(sources, held_out=held_out):
        standardise(record, None, where)
        yield where, to_row(*row_fields(record, where))


def row_fields(record: Record, where: str) -> RowFields:
    columns = tuple(record)
    if (prompt := take_column(record, "prompt", where)) is None:
        prompt = take_column(record, "question", where)
    if prompt is None:
        raise BadInput(
            f"{where}: no value for 'prompt' or 'question' (the columns are: {', '.join(columns):.200}); "
            "a mapping such as columns: {prompt: NAME} names another column"
        )
    answer = as_text(take_column(record, "answer", where), where)
    if not isinstance(prompt, str):
        prompt = checked_turns(prompt, f"{where}: a prompt")
    elif not prompt or prompt.isspace():
        raise BadInput(f"{where}: the prompt is empty")
    return prompt, answer, dict(record)


def to_row(prompt: str | Turns, answer: str | None, columns: dict[str, Any]) -> Row:
    return Row(prompt=prompt, answer=answer, columns=plain_values(columns))
