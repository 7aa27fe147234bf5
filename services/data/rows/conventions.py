"""Rows of verl, TRL, ShareGPT and Alpaca, given the columns that `rows` and `examples` read."""

import functools
from typing import Any

from paceline.protocol.config.algorithms.base import RowKind
from paceline.protocol.errors import BadInput
from paceline.services.data.media.markers import media_columns, media_keys
from paceline.services.data.readers.columns import (
    as_text,
    find_column,
    get_column,
    is_scalar,
    set_column,
    spellings,
)
from paceline.services.data.readers.records import Cells, Record, Turns
from paceline.services.data.readers.written_values import decoded, looks_like_turns
from paceline.services.data.rows.turns import checked_turns, standard_tools, standard_turns

_ASKING = ("prompt", "question")
_ANSWERING = ("completion", "messages", "chosen", "rejected")
_PANDAS_INDEX = "__index_level_0__"


def standardise(record: Record, kind: RowKind | None, where: str) -> None:
    """Changes `record` in place, and keeps the columns that it reads. `kind` is None online."""
    names = spellings(tuple(record))
    record.pop(_PANDAS_INDEX, None)
    is_table = isinstance(record, Cells)
    if is_table and record.get("answer") == "":
        record["answer"] = None
    is_verl = "reward_model" in names and _from_verl(record, where)
    if "tools" in record:
        record["tools"] = standard_tools(record["tools"], f"{where}, column 'tools'")
    for key in _conversation_keys(tuple(record), kind is None):
        if not isinstance(value := record[key], str) or ((is_table or is_verl) and looks_like_turns(value)):
            record[key] = _turns(record, value, f"{where}, column '{key}'")
    has_prompt = any(record[key] is not None for name in _ASKING for key in names.get(name, ()))
    if has_prompt:
        if "instruction" in names and "output" in names and kind is not None:
            _answer_with(record, get_column(record, "output", where), where)
    elif kind != "completion" or get_column(record, "text", where) is None:
        _find_prompt(record, kind, where)


def implies_chat(record: Record, kind: RowKind | None, where: str) -> bool:
    """Says whether a row's text is meant for the chat template. `standardise` must not have run yet."""

    def has(*names: str) -> bool:
        return any(get_column(record, name, where) not in (None, "") for name in names)

    if has("prompt"):
        return find_column(record, "system", where) is not None
    return has("question") or (has("problem") and not (kind == "completion" and has("text")))


@functools.lru_cache(maxsize=64)
def _conversation_keys(keys: tuple[str, ...], is_online: bool) -> list[str]:
    """Of an online row, all but the prompt goes to its rewards as it was written."""
    names = _ASKING if is_online else _ASKING + _ANSWERING
    return [key for name in names for key in spellings(keys).get(name, ())]


def _turns(record: Record, value: Any, where: str) -> Any:
    files: dict[str, list] = {}
    value = decoded(value, where) if looks_like_turns(value) else value
    turns = standard_turns(value, where, files, record.get("tools"))
    for name, found in files.items():
        keys = [key for key, kind in media_keys(media_columns(record)).items() if f"{kind}s" == name]
        given = record[keys[0]] if keys else None
        if not (found or given):
            raise BadInput(f"{where}: a part stands for one of the row's '{name}', and it has none")
        if found and given and given != found:  # A pair's sides may each repeat the prompt's.
            raise BadInput(
                f"{where}: its parts name other {name} than the rest of the row does; "
                f"list them all, in order, in the column '{name}'"
            )
        if found and not given:
            record[name] = found
    return turns


def _from_verl(record: Record, where: str) -> bool:
    """Returns False where `reward_model` is some other column of that name."""
    grading = get_column(record, "reward_model", where)
    if isinstance(grading, str) and grading.lstrip().startswith("{"):
        grading = decoded(grading, f"{where}, column 'reward_model'")
    if not isinstance(grading, dict) or "ground_truth" not in grading:
        return False
    record[find_column(record, "reward_model", where) or "reward_model"] = grading
    if isinstance(extra := record.get("extra_info"), str):
        extra = decoded(extra, f"{where}, column 'extra_info'") if extra.strip() else None
    if extra is not None and not isinstance(extra, dict):
        raise BadInput(f"{where}, column 'extra_info': expected keys and values, not {extra!r:.60}")
    if "extra_info" in record:
        record["extra_info"] = extra or {}
    if not is_scalar(get_column(record, "answer", where)):
        truth = grading["ground_truth"]
        set_column(record, "answer", truth if is_scalar(truth) else None)
    return True


def _find_prompt(record: Record, kind: RowKind | None, where: str) -> None:
    for name in ("messages", "conversations", "conversation"):
        if value := get_column(record, name, where):
            turns = _turns(record, value, f"{where}, column '{name}'")
            if not isinstance(turns, str):
                turns = checked_turns(turns, f"{where}: '{name}'")
                return _from_conversation(record, turns, kind, where, is_sharegpt=name != "messages")
    if get_column(record, "instruction", where) is not None:
        _from_alpaca(record, where)
    elif (problem := get_column(record, "problem", where)) is not None:
        set_column(record, "prompt", problem)
    elif kind is None and get_column(record, "chosen", where) is not None:
        _from_implicit_pair(record, where)
    return None


def _from_conversation(
    record: Record, turns: Turns, kind: RowKind | None, where: str, *, is_sharegpt: bool
) -> None:
    if is_sharegpt and turns[0]["role"] != "system":
        turns = _system_turn(record, where) + turns
    has_reply = len(turns) > 1 and turns[-1]["role"] == "assistant"
    has_completion = get_column(record, "completion", where) is not None
    if kind == "completion" and (has_reply or not has_completion):
        set_column(record, "messages", turns)
    elif kind == "pair":
        if not has_reply:  # Otherwise it repeats the chosen side, and the sides hold their prompt.
            set_column(record, "prompt", turns)
    else:
        set_column(record, "prompt", turns[:-1] if has_reply else turns)
        if kind == "completion":
            set_column(record, "messages", None)
        elif has_reply and kind is None:
            _answer_with(record, turns[-1]["content"] or None, where)
        elif has_reply and not has_completion:
            set_column(record, "completion", turns[-1:])


def _from_alpaca(record: Record, where: str) -> None:
    """It becomes a conversation, since nothing in its text marks where the answer begins."""
    parts = [_text(record, name, where) for name in ("instruction", "input", "context")]
    if not (asked := "\n\n".join(part for part in parts if part.strip())):
        raise BadInput(f"{where}: 'instruction' is empty")
    turns = _system_turn(record, where)
    if isinstance(history := get_column(record, "history", where) or [], str):
        history = decoded(history, f"{where}, column 'history'")
    if not isinstance(history, list) or not all(isinstance(p, list) and len(p) == 2 for p in history):
        raise BadInput(f"{where}, column 'history': expected a list of [instruction, output]")
    for earlier, reply in history:
        turns += [{"role": "user", "content": earlier}, {"role": "assistant", "content": reply}]
    set_column(record, "prompt", [*turns, {"role": "user", "content": asked}])
    _answer_with(record, _text(record, "output", where) or _text(record, "response", where) or None, where)


def _from_implicit_pair(record: Record, where: str) -> None:
    chosen, rejected = (
        _turns(record, get_column(record, name, where), f"{where}, column '{name}'")
        for name in ("chosen", "rejected")
    )
    if isinstance(chosen, list) and isinstance(rejected, list):
        sides = zip(chosen[:-1], rejected[:-1], strict=False)
        shared = next(
            (place for place, (a, b) in enumerate(sides) if a != b), min(len(chosen), len(rejected)) - 1
        )
        if shared > 0:
            set_column(record, "prompt", chosen[:shared])


def _answer_with(record: Record, answer: Any, where: str) -> None:
    if get_column(record, "answer", where) is None:
        set_column(record, "answer", answer)


def _system_turn(record: Record, where: str) -> Turns:
    return [{"role": "system", "content": text}] if (text := _text(record, "system", where)) else []


def _text(record: Record, name: str, where: str) -> str:
    if (value := get_column(record, name, where)) is not None and not is_scalar(value):
        raise BadInput(f"{where}, column '{name}': expected text, not {value!r:.60}")
    return as_text(value, where) or ""
