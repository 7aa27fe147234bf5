"""Finding the token that completes a stop string in a sample's text."""

from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class StopStrings:
    """The text keeps special tokens. Without strings, no tokenizer is needed and no sample ends."""

    def __init__(self, folder: Path | str, strings: Sequence[str]) -> None:
        self._folder, self._strings, self._longest = folder, strings, max(map(len, strings), default=0)
        self._may_complete = cache(self._holds_a_last_character)
        self._extended = lru_cache(maxsize=256)(self._extend)

    def with_strings(self, more: Sequence[str]) -> "StopStrings":
        """A request may have stop strings of its own."""
        return self._extended(tuple(more)) if more else self

    def end(self, ids: Sequence[int], new_ids: Sequence[int]) -> int | None:
        """Counts the `new_ids` up to the one that completes a stop string. The `ids` before hold none."""
        if self._strings:
            for count, token in enumerate(new_ids, 1):
                if self._may_complete(token):
                    text = self._tail([*ids, *new_ids[:count]])
                    if any(string in text for string in self._strings):
                        return count
        return None

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False, mistral_format=False)

    def _extend(self, more: tuple[str, ...]) -> "StopStrings":
        extended = StopStrings(self._folder, [*self._strings, *more])
        extended._tokenizer = self._tokenizer
        return extended

    def _holds_a_last_character(self, token: int) -> bool:
        """Few tokens hold a stop string's last character, so most need no decoding of the text."""
        text = self._decode([token, token])  # Some tokenizers drop the space before a text's first token.
        return _PART_OF_A_CHARACTER in text or any(string[-1] in text for string in self._strings)

    def _tail(self, ids: list[int]) -> str:
        """Decodes the last token, and enough whole characters before it for any stop string."""
        needed = self._longest + len(self._decode(ids[-1:])) + 1
        for count in range(min(needed, len(ids)), len(ids) + 1):
            text = self._decode(ids[-count:])
            if len(text) >= needed and not text.startswith(_PART_OF_A_CHARACTER):
                break
        return text

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
