"""A tokenizer whose chat template always gets the job's options."""

import re
from collections.abc import Mapping
from typing import Any

from protocol.errors import BadInput

_WORDS = {"true": True, "false": False}
_OURS = ("messages", "tools", "tokenize", "add_generation_prompt", "continue_final_message")


class ChatFormat:
    """In all else, it is the tokenizer."""

    def __init__(self, tokenizer: Any, options: Mapping[str, str]) -> None:
        self._tokenizer, self._options = tokenizer, {key: _typed(text) for key, text in options.items()}
        for key in options:
            if key in _OURS:
                raise BadInput(f"data.chat_options: Paceline sets '{key}' itself")
            if not re.search(rf"\b{re.escape(key)}\b", str(self.chat_template or "")):
                raise BadInput(f"data.chat_options: the model's chat template does not read '{key}'")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_tokenizer"), name)

    def __call__(self, *texts: Any, **options: Any) -> Any:
        return self._tokenizer(*texts, **options)

    def apply_chat_template(self, turns: list[dict[str, Any]], **options: Any) -> Any:
        return self._tokenizer.apply_chat_template(turns, **self._options, **options)


def _typed(text: str) -> str | bool | int:
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else _WORDS.get(text.lower(), text)
