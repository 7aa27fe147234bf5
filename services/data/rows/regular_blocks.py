"""A shortcut for blocks whose rows all have one common form: they are checked a column at a time.

It accepts only what `conventions`, `rows` and `examples` accept, and finds the same text. Anything else
leaves the block to them, row by row, which is several times slower and has the messages.
"""

from decimal import Decimal
from itertools import chain, repeat
from types import NoneType
from typing import Any

from paceline.protocol.config.algorithms.base import RowKind
from paceline.protocol.errors import BadInput
from paceline.services.data.media.markers import COLUMNS
from paceline.services.data.readers.blocks import Columns
from paceline.services.data.readers.columns import spellings
from paceline.services.data.readers.records import WrittenNumber
from paceline.services.data.readers.written_values import any_looks_like_turns
from paceline.services.data.rows.examples import REASONING_COLUMN, Example, with_prompt

_SCALARS = {str, int, bool, float, WrittenNumber, Decimal, NoneType}
_CONVERSATIONAL = ("prompt", "question", "completion", "messages", "chosen", "rejected")


def regular_prompts(columns: Columns) -> list[Any] | None:
    if (keys := _keys(columns)) is None:
        return None
    allowed = {"answer": _SCALARS}
    if "reward_model" in keys:
        allowed |= dict.fromkeys(("reward_model", "extra_info"), {dict, NoneType})  # noqa: RUF024
    if any(name in keys and not columns.types(keys[name]) <= types for name, types in allowed.items()):
        return None
    asking: list[str] = [name for name in ("prompt", "question") if name in keys]
    if not asking and not keys.keys() & {"messages", "conversations", "conversation", "instruction"}:
        asking = ["problem"] if "problem" in keys else []
    found = [_regular(columns, keys[name]) for name in asking]
    return found[0] if found and all(found) else None


def regular_examples(columns: Columns, kind: RowKind, *, chat: bool) -> list[Example] | None:
    if (keys := _keys(columns)) is None or keys.keys() & {"reward_model", REASONING_COLUMN}:
        return None
    names = _answering_names(set(keys), kind)
    found = {name: _regular(columns, keys[name]) for name in {*_CONVERSATIONAL, *names} if name in keys}
    if not names or not all(found.values()):
        return None
    sides: list[Any] = [found[name] for name in names]
    if len({type(side[0]) for side in sides}) > 1 or (names == ["messages"] and isinstance(sides[0][0], str)):
        return None
    if kind == "labelled" and ("label" not in keys or columns.types(keys["label"]) != {bool}):
        return None
    labels = columns.values(keys["label"]) if kind == "labelled" else repeat(None)
    prompts = (names != ["messages"] and (found.get("prompt") or found.get("question"))) or repeat(None)
    try:
        return [
            Example(*with_prompt(prompt, completions, chat, "")[:2], label)
            for prompt, label, *completions in zip(prompts, labels, *sides, strict=False)
        ]
    except BadInput:
        return None


def _answering_names(names: set[str], kind: RowKind) -> list[str]:
    """Names the completions' columns, or none if the prompt would have to be found in another."""
    has_prompt = bool(names & {"prompt", "question"})
    if kind == "completion" and "messages" in names:
        return [] if "completion" in names else ["messages"]
    if kind == "pair":
        is_elsewhere = names & {"messages", "conversations", "conversation", "instruction", "problem"}
        is_regular = {"chosen", "rejected"} <= names and (has_prompt or not is_elsewhere)
        return ["chosen", "rejected"] if is_regular else []
    if has_prompt:
        return sorted(names & {"completion", "answer"})[-1:]  # `completion` wins.
    return ["text"] if kind == "completion" and "text" in names else []


def _keys(columns: Columns) -> dict[str, str] | None:
    spelt = spellings(columns.names)
    if spelt.keys() & {"tools", "system", *COLUMNS} or len(spelt) < len(columns.names):
        return None
    return {name: key for name, (key,) in spelt.items()}


def _regular(columns: Columns, key: str) -> list[Any] | None:
    """Returns the column if it is all text, or all conversations of nothing but roles and text."""
    types = set(map(type, values := columns.values(key)))
    if not all(values):
        return None
    if types == {str}:
        return None if any(map(str.isspace, values)) or any_looks_like_turns(values) else values
    turns = list(chain.from_iterable(values)) if types == {list} else []
    if set(map(type, turns)) != {dict} or set(map(len, turns)) != {2}:
        return None
    is_text = all({type(turn.get(name)) for turn in turns} == {str} for name in ("role", "content"))
    roles = {turn["role"] for turn in turns} if is_text else set()
    return values if is_text and all(role == role.strip().lower() for role in roles) else None
