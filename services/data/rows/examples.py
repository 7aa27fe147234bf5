"""The rows of offline algorithms: a prompt with given completions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from paceline.protocol.config.algorithms.base import RowKind
from paceline.protocol.errors import BadInput, mapping_hint
from paceline.protocol.reasoning import END_THINK
from paceline.services.data.media.markers import media_keys
from paceline.services.data.readers.columns import as_text, get_column, take_column
from paceline.services.data.readers.records import Record, Turns, plain_values
from paceline.services.data.rows.turns import (
    Tools,
    are_tools,
    as_turns,
    checked_turns,
    is_trained,
    opened_by,
    reasoning_of,
    template_options,
)

REASONING_COLUMN = "reasoning_content"
_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_FORMS = {
    "completion": "'messages', 'text', or a 'prompt' with a 'completion' or an 'answer'",
    "pair": "'chosen' and 'rejected'",
    "labelled": "'prompt', 'completion' and 'label'",
}


class Example(NamedTuple):
    """It is all text, or all turns. An empty prompt is whatever the completions' tokens start with."""

    prompt: str | Turns
    completions: list[Any]  # one; or chosen, then rejected
    label: bool | None = None
    tools: Tools | None = None  # for the chat template
    columns: dict[str, Any] | None = None  # those with images and videos, and beside them `system`
    options: dict[str, Any] | None = None  # for the chat template too


def joined(prompt: str | Turns, completions: Sequence[str | Turns], *, chat: bool) -> Example:
    """Text beside turns, or under `chat`, becomes the user's or the assistant's turn."""
    if not chat and all(isinstance(part, str) for part in (prompt, *completions)):
        return Example(prompt, list(completions))
    turns = as_turns(prompt)
    begun = turns[-1]["content"] if turns[-1]["role"] == "assistant" else None

    def replies(completion: str | Turns) -> Turns:
        if isinstance(completion, str):  # It continues a turn that the prompt has begun.
            return [{"role": "assistant", "content": (begun or "") + completion}]
        return turns[len(asked) :] + completion

    asked = turns if begun is None else turns[:-1]
    return Example(asked, [replies(completion) for completion in completions])


def to_example(record: Record, kind: RowKind, chat: bool, where: str) -> Example:
    """The columns that it reads leave `record`."""
    columns = tuple(record)

    def take(*names: str) -> Any:
        """Takes the first of these columns that has a value."""
        for name in names:
            value = take_column(record, name, where)
            if isinstance(value, list | dict):
                return checked_turns(value, f"{where}: '{name}'")
            if (text := as_text(value, where)) is not None:
                if not text.strip():
                    raise BadInput(f"{where}: '{name}' is empty")
                return text
        return None

    label = _label(take_column(record, "label", where), where) if kind == "labelled" else None
    prompt = take("prompt", "question")
    if kind == "pair":
        completions = [take("chosen"), take("rejected")]
    else:
        whole = take("messages") if kind == "completion" else None
        completions = [whole or (prompt and take("completion", "answer"))]
        if whole or not completions[0]:
            text = take("text") if kind == "completion" and not (whole or prompt) else None
            prompt, completions = None, [whole or text]
    if None in completions or (kind == "labelled" and label is None):
        raise BadInput(
            f"{where}: this algorithm reads {_FORMS[kind]} (the row has: {', '.join(columns):.200}); "
            + mapping_hint("chosen" if kind == "pair" else "completion")
        )
    if len({type(completion) for completion in completions}) > 1:
        raise BadInput(f"{where}: 'chosen' and 'rejected' must both be text, or both conversations")
    prompt, completions, *_ = with_prompt(prompt, completions, chat, where)
    if reasoning := take_column(record, REASONING_COLUMN, where):
        completions = [_with_reasoning(completions, reasoning, where)]
    prompt = opened_by(system := get_column(record, "system", where), prompt)
    has_tools = not isinstance(prompt, str) and are_tools(record.get("tools"))
    tools = plain_values(record.pop("tools")) if has_tools else None
    shown = {key: record[key] for key in media_keys(record)}  # An empty one may mean a lost file.
    if shown and system:
        shown["system"] = system
    options = None if isinstance(prompt, str) else template_options(record, where)
    return Example(prompt, completions, label, tools, shown or None, options)


def _with_reasoning(completions: list[Any], reasoning: Any, where: str) -> Turns:
    """A row's reasoning is its last reply's, unless that has its own."""
    cure = f"or remove it with data.columns: {{{REASONING_COLUMN}: null}}"
    if not isinstance(reasoning, str):
        raise BadInput(f"{where}: '{REASONING_COLUMN}' is not text; make it so, {cure}")
    if len(completions) > 1:
        raise BadInput(
            f"{where}: '{REASONING_COLUMN}' belongs to neither side; move it into its turn, {cure}"
        )
    if isinstance(completions[0], str):
        raise BadInput(f"{where}: '{REASONING_COLUMN}' needs a conversation; set data.chat: true, {cure}")
    turns = list(completions[0])
    last = max(place for place, turn in enumerate(turns) if turn["role"] == "assistant")
    if not reasoning_of(turns[last]) and END_THINK not in turns[last]["content"]:
        turns[last] = turns[last] | {"reasoning_content": reasoning}
    return turns


def with_prompt(prompt: str | Turns | None, completions: list[Any], chat: bool, where: str) -> Example:
    if isinstance(completions[0], str):
        if prompt is None and chat:
            raise BadInput(f"{where}: data.chat needs a 'prompt' to make the user's turn of")
        return joined(prompt or "", completions, chat=chat)
    if prompt is not None and not all(_repeats(prompt, turns) for turns in completions):
        example = joined(prompt, completions, chat=True)
    elif isinstance(prompt, list) and len(completions) == 1 and prompt[-1]["role"] != "assistant":
        example = Example(prompt, [completions[0][len(prompt) :]])
    else:
        # A pair's prompt is all that its sides share; a single conversation's ends at the first reply.
        shared = 0
        for same_place in zip(*(turns[:-1] for turns in completions), strict=False):
            is_reply = same_place[0]["role"] == "assistant" and shared > 0
            if same_place[0] != same_place[-1] or (is_reply and len(completions) == 1):
                break
            shared += 1
        example = Example(completions[0][:shared], [turns[shared:] for turns in completions])
    if not example.prompt:
        raise BadInput(f"{where}: no turn comes before the answer, or the two sides differ in their first")
    if not all(any(map(is_trained, turns)) for turns in example.completions):
        raise BadInput(
            f"{where}: no turn of the 'assistant' follows the prompt, or each has weight 0, "
            "so nothing would be trained"
        )
    return example


def _repeats(prompt: str | Turns, turns: Turns) -> bool:
    """Many sets give whole conversations beside a prompt."""
    return (
        turns[0]["role"] in ("user", "system") if isinstance(prompt, str) else turns[: len(prompt)] == prompt
    )


def _label(value: Any, where: str) -> bool | None:
    if value is not None and str(value).strip().lower() not in _LABELS:
        raise BadInput(f"{where}: 'label' is true or false, or 1 or 0, not {value!r:.60}")
    return None if value is None else _LABELS[str(value).strip().lower()]
