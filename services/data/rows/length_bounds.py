"""What is known of a row without a tokenizer. It bounds the row's tokens, and tells it from other rows."""

import json
import os
import unicodedata
from typing import Any

from paceline.protocol.messages import Row
from paceline.protocol.reasoning import END_THINK, THINK
from paceline.services.data.media.markers import COLUMNS, media_keys
from paceline.services.data.readers.records import Turns
from paceline.services.data.rows.examples import Example
from paceline.services.data.rows.turns import are_tools

UNBOUNDED = 2**31 - 1
_STAND_IN = "x y z"
# Templates treat empty and reasoning turns apart, so forms mark them. Stored digests hold no such marks.
_EMPTY, _REASONS = "\2", "\3"
FORM_MARKS = str.maketrans("", "", _EMPTY + _REASONS)
# The text of a row; its form without the text, as in "system,user,"; bytes of its prompt; and of all of it.
LengthBound = tuple[bytes, str, int, int]


def prompt_bound(prompt: str | Turns, tools: Any = None, options: Any = None, form: str = "") -> LengthBound:
    """`form` tells text that goes through the chat template from text beside it that does not."""
    text, form = (prompt, form) if isinstance(prompt, str) else _flattened(prompt, tools)
    if options:
        text, form = _with_options(text, form, options)
    size = len(text) if text.isascii() else _size(text)
    return text.encode(), form, size, size


def example_bound(example: Example) -> LengthBound:
    prompt, completions, _, tools, _, options = example
    asked, form = _flattened(prompt, tools)
    if options:
        asked, form = _with_options(asked, form, options)
    text = asked
    for completion in completions:
        own, own_form = _flattened(completion)
        text, form = f"{text}\1{own}", f"{form}|{own_form}"
    size = _size(text)
    if text.count(END_THINK) > form.count(_REASONS) and not isinstance(prompt, str):
        size = UNBOUNDED  # A template may drop what lies between two such tags, which only rendering shows.
    if len(completions) == 2 and isinstance(prompt, str) and len(prompt) < 32:
        # Two texts that share no whole word may share no token, which only the tokenizer can tell.
        shared = os.path.commonprefix([prompt + side[:64] for side in completions])  # noqa: RUF071
        size = size if len(shared.split(maxsplit=1)) == 2 else UNBOUNDED
    return text.encode(), form if prompt else f"-{form}", _size(asked) if prompt else size, size


def with_media(bound: LengthBound, columns: dict[str, Any]) -> LengthBound:
    """Only the model's processor can tell its length. Checkpoints hold a digest of this text, so only
    columns in lower case may add to it."""
    text, form, *_ = bound
    named = {name: columns[name] for name in COLUMNS if name in columns}
    text += repr(named).encode() if named else b""
    return text, form, UNBOUNDED, UNBOUNDED


def without_text(item: Row | Example) -> Any:
    """Keeps the row's form. Its tokens are then what a chat template adds to rows of this form."""

    def emptied(part: str | Turns) -> str | Turns:
        if isinstance(part, str):
            return part and _STAND_IN
        texts = {"": _STAND_IN, _EMPTY: "", _REASONS: f"{THINK}{_STAND_IN}{END_THINK}{_STAND_IN}"}
        return [turn | {"content": texts[_mark(turn["content"])]} for turn in part]

    if isinstance(item, Row):
        files = media_keys(item.columns)
        columns = {name: value for name, value in item.columns.items() if name not in files}
        return item.model_copy(update={"prompt": emptied(item.prompt), "columns": columns})
    return item._replace(
        prompt=emptied(item.prompt), completions=list(map(emptied, item.completions)), columns=None
    )


def _flattened(part: str | Turns, tools: Any = None) -> tuple[str, str]:
    if isinstance(part, str):
        return part, ""
    texts, form = [], ""
    for turn in part:
        texts.append(turn["content"])
        form += turn["role"] + _mark(turn["content"]) + ","
        if len(turn) > 2:
            others = {key: value for key, value in turn.items() if key not in ("role", "content")}
            texts.append(_at_its_longest(others))
            form += (
                f"{sorted(others)}{len(calls) if isinstance(calls := turn.get('tool_calls'), list) else 0},"
            )
    if tools is not None and are_tools(tools):
        texts.append(_at_its_longest(tools))
        form += f"{len(tools)} tools,"
    return "\0".join(texts), form


def _mark(content: str) -> str:
    if not content:
        return _EMPTY
    return _REASONS if END_THINK in content else ""


def _with_options(text: str, form: str, options: dict[str, Any]) -> tuple[str, str]:
    """A switch may have the template write much more, so its value is part of the form."""
    switches = {
        key: value if isinstance(value, bool) or len(str(value)) < 8 else "" for key, value in options.items()
    }
    return f"{text}\0{_at_its_longest(options)}", f"{form}{switches},"


def _at_its_longest(value: Any) -> str:
    """No template writes the value in more characters."""
    return json.dumps(value, indent=4, sort_keys=True, default=str)


def _size(text: str) -> int:
    """A token takes at least a byte, but some tokenizers normalise first, which can lengthen the text."""
    if text.isascii():
        return len(text)
    return max(len(text.encode()), len(unicodedata.normalize("NFKC", text).encode()))
