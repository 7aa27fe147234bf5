"""From records to rows with a prompt and an answer."""

from typing import Any

from paceline.protocol.errors import BadInput, mapping_hint
from paceline.protocol.messages import Row
from paceline.services.data.readers.columns import as_text, get_column, is_scalar, take_column
from paceline.services.data.readers.records import Record, Turns, plain_values
from paceline.services.data.rows.turns import as_turns, checked_turns, opened_by

# A `Row` that is cheap to make and to store.
RowFields = tuple[str | Turns, str | None, dict[str, Any], dict[str, Any]]


def row_fields(record: Record, where: str) -> RowFields:
    columns, written = tuple(record), {}
    if (prompt := take_column(record, "prompt", where)) is None:
        prompt = written["question"] = take_column(record, "question", where)
    if prompt is None:
        raise BadInput(
            f"{where}: no value for 'prompt' or 'question' (the columns are: {', '.join(columns):.200}); "
            + mapping_hint("prompt")
        )
    answer = _answer(record, written, where)
    if not isinstance(prompt, str):
        prompt = checked_turns(prompt, f"{where}: a prompt")
    elif not prompt or prompt.isspace():
        raise BadInput(f"{where}: the prompt is empty")
    return prompt, answer, dict(record), written


def with_system(fields: RowFields, *, chat: bool) -> RowFields:
    prompt, answer, columns, written = fields
    system = get_column(columns, "system", "a row")
    if system and chat:
        prompt = as_turns(prompt)
    return opened_by(system, prompt), answer, columns, written


def to_row(
    prompt: str | Turns,
    answer: str | None,
    columns: dict[str, Any],
    written: dict[str, Any],
    chat: bool = False,
) -> Row:
    columns, written = plain_values(columns), plain_values(written)
    return Row(prompt=prompt, answer=answer, columns=columns, as_written=written, chat=chat)


def unprompted_row(record: Record, where: str) -> Row:
    """Scoring may need no prompt."""
    written: dict[str, Any] = {}
    return to_row("", _answer(record, written, where), record, written)


def _answer(record: Record, written: dict[str, Any], where: str) -> str | None:
    answer = take_column(record, "answer", where)
    if answer is not None and not isinstance(answer, str):
        written["answer"] = answer
    return as_text(answer, where) if is_scalar(answer) else None
