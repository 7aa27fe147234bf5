"""From rows to token ids. `tokenized_examples` does the same for rows with given completions."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from paceline.protocol.config.data import DataSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.services.data.chat.format import ChatFormat, Ids
from paceline.services.data.prompt_set import Prompt, PromptSet
from paceline.services.data.rows.turns import Tools, are_tools, as_turns, template_options

# A tokenizer takes about 200 bytes of memory for each character that it is given at once.
_CHARACTERS_AT_ONCE = 2**18
_ROWS_AT_ONCE = 256
_TOKENS_PER_CUT = 64  # Cutting a text adds fewer than these.


class Encoder(ABC):
    """Encodes rows of one kind, and holds them to the job's limits."""

    def __init__(self, spec: DataSpec, prompt_limit: int, limit: int) -> None:
        self.spec, self.prompt_limit, self.limit = spec, prompt_limit, limit

    @abstractmethod
    def encode(self, rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Prompt]]:
        """It applies no limit on length."""

    @abstractmethod
    def nothing_fits(self, rows: int) -> BadInput: ...

    def fitting(self, rows: Iterable[tuple[str, Any]]) -> Iterator[Prompt | None]:
        """None stands for a row that is dropped."""
        for where, prompt in self.encode(rows):
            over = "over " if prompt.is_partial else ""
            if prompt.tokenized_examples and (length := prompt.lengths.sequence) > self.limit:
                excess = f"the row has {over}{length:,} tokens, and at most {self.limit:,} fit"
            elif len(prompt.ids) > self.prompt_limit:
                excess = (
                    f"the prompt has {over}{len(prompt.ids):,} tokens, and at most {self.prompt_limit:,} fit"
                )
            else:
                yield prompt
                continue
            if self.spec.overlong != "drop":
                raise BadInput(f"{where}: {excess}; set data.overlong: drop to leave such rows out")
            yield None

    def collect(self, fitted: Iterable[Prompt | None]) -> PromptSet:
        fitted = list(fitted)
        prompts = [prompt for prompt in fitted if prompt is not None]
        if fitted and not prompts:
            raise self.nothing_fits(len(fitted))
        return PromptSet(prompts, len(fitted) - len(prompts))


class PromptEncoder(Encoder):
    def __init__(
        self,
        chat: ChatFormat,
        spec: DataSpec,
        limit: int,
        tools: Tools | None,
        *,
        shows_row_tools: bool = True,
    ) -> None:
        """The job's `tools` take the place of a row's."""
        super().__init__(spec, limit, limit)
        self._chat, self._tools, self._shows_row_tools = chat, tools, shows_row_tools
        # Text gets whatever the tokenizer puts in front. A template writes its own special tokens.
        self._opening = opening_ids(chat.tokenizer)

    def encode(self, rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Prompt]]:
        opening = self._opening
        for chunk in self._rendered(rows):
            if start := overlong_start(self._chat, chunk[0][2], self.limit):
                yield chunk[0][0], Prompt(chunk[0][1], np.array(start, np.int32), is_partial=True)
                continue
            encoded = self._chat.encode(*(text for *_, text in chunk))
            for (where, row, _), ids in zip(chunk, encoded, strict=True):
                if row.is_raw_text and ids[: len(opening)] != opening:
                    ids = opening + ids
                if not ids:
                    raise BadInput(f"{where}: the prompt has no tokens")
                yield where, Prompt(row, np.array(ids, np.int32))

    def nothing_fits(self, rows: int) -> BadInput:
        return BadInput(f"all {rows:,} prompts are longer than the {self.limit:,} tokens that fit")

    def _rendered(self, rows: Iterable[tuple[str, Row]]) -> Iterator[list[tuple[str, Row, str]]]:
        """Yields chunks of rows with their text. A row that would overfill a chunk comes alone."""
        chunk: list[tuple[str, Row, str]] = []
        characters = 0
        for where, row in rows:
            text = self._render(row, where)
            if chunk and (len(chunk) == _ROWS_AT_ONCE or characters + len(text) > _CHARACTERS_AT_ONCE):
                yield chunk
                chunk, characters = [], 0
            chunk.append((where, row, text))
            characters += len(text)
        if chunk:
            yield chunk

    def _render(self, row: Row, where: str) -> str:
        if row.is_raw_text:
            return str(row.prompt)
        tools = self._tools
        if not tools and self._shows_row_tools and are_tools(row.columns.get("tools")):
            tools = row.columns["tools"]
        return self._chat.render_prompt(
            as_turns(row.prompt), where, tools, template_options(row.columns, where)
        )


def overlong_start(chat: ChatFormat, text: str, limit: int) -> Ids | None:
    """Returns a long text's first tokens if they alone pass the limit. All of it could take gigabytes."""
    if len(text) <= _CHARACTERS_AT_ONCE:
        return None
    ids: Ids = []
    for pieces, first in enumerate(range(0, len(text), _CHARACTERS_AT_ONCE), 1):
        ids += chat.encode(text[first : first + _CHARACTERS_AT_ONCE])[0]
        if len(ids) > limit + _TOKENS_PER_CUT * pieces:
            return ids[: -_TOKENS_PER_CUT * pieces]
    return None


def opening_ids(tokenizer: Any) -> list[int]:
    """A closing token such as EOS is left out, as it would end the text that the model is to continue."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)]
