"""A tokenizer whose chat template always gets the job's options."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from protocol.errors import BadInput

_WORDS = {"true": True, "false": False}
_OURS = ("messages", "tools", "tokenize", "add_generation_prompt", "continue_final_message")
# A template that prints today's date would make other prompts each day, and no run could resume.
_CLOCK, _FIXED_DATE = "strftime_now", "2026-01-01"


class ChatFormat:
    """In all else, it is the tokenizer."""

    def __init__(self, tokenizer: Any, options: Mapping[str, str], processor: Any = None) -> None:
        """A `processor` brings its own template, which reads each turn as a list of parts."""
        self._in_parts = processor is not None
        self.chat_template = (processor and processor.chat_template) or tokenizer.chat_template
        self._tokenizer = tokenizer
        self._options: dict[str, Any] = {key: _typed(text) for key, text in options.items()}
        for key in options:
            if key in _OURS:
                raise BadInput(f"data.chat_options: Paceline sets '{key}' itself")
            if not re.search(rf"\b{re.escape(key)}\b", str(self.chat_template or "")):
                raise BadInput(f"data.chat_options: the model's chat template does not read '{key}'")
        if _CLOCK in str(self.chat_template):
            self._options[_CLOCK] = _date(options.get(_CLOCK, _FIXED_DATE)).strftime

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_tokenizer"), name)

    def __call__(self, *texts: Any, **options: Any) -> Any:
        return self._tokenizer(*texts, **options)

    def apply_chat_template(self, turns: list[dict[str, Any]], **options: Any) -> Any:
        if self._in_parts:
            turns, options = list(map(_in_parts, turns)), options | {"chat_template": self.chat_template}
        return self._tokenizer.apply_chat_template(turns, **self._options, **options)


def _in_parts(turn: dict[str, Any]) -> dict[str, Any]:
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def _date(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise BadInput(f"data.chat_options.{_CLOCK} takes a date such as {_FIXED_DATE}") from None


def _typed(text: str) -> str | bool | int:
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else _WORDS.get(text.lower(), text)
