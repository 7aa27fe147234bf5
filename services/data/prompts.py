"""From rows to token ids. `passages` does the same for rows with given completions."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from jinja2 import TemplateError

from protocol.errors import BadInput
from protocol.job import DataSpec
from protocol.messages import Row
from services.data.prompt_set import Prompt, PromptSet
from services.data.turns import Tools, are_tools, as_turns

_ROWS_AT_ONCE = 256


class Encoder(ABC):
    """Encodes rows of one kind, and holds them to the job's limits."""

    def __init__(self, spec: DataSpec, prompt_limit: int, limit: int) -> None:
        self.spec, self.prompt_limit, self.limit = spec, prompt_limit, limit

    @abstractmethod
    def encode(self, rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Prompt]]:
        """Of any length."""

    @abstractmethod
    def nothing_fits(self, rows: int) -> BadInput: ...

    def fitting(self, rows: Iterable[tuple[str, Any]]) -> Iterator[Prompt | None]:
        """None stands for a row that is dropped."""
        for where, prompt in self.encode(rows):
            if prompt.passages and (length := prompt.lengths.sequence) > self.limit:
                excess = f"the row has {length:,} tokens, and at most {self.limit:,} fit"
            elif len(prompt.ids) > self.prompt_limit:
                excess = f"the prompt has {len(prompt.ids):,} tokens, and at most {self.prompt_limit:,} fit"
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
        self, tokenizer: Any, spec: DataSpec, limit: int, tools: Tools | None, *, shows_row_tools: bool = True
    ) -> None:
        """The job's `tools` take the place of a row's."""
        super().__init__(spec, limit, limit)
        self._tokenizer, self._tools, self._shows_row_tools = tokenizer, tools, shows_row_tools
        # Text gets whatever the tokenizer puts in front. A template writes its own special tokens.
        self._opening = opening_ids(tokenizer)

    def encode(self, rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Prompt]]:
        rows, opening = iter(rows), self._opening
        while chunk := list(islice(rows, _ROWS_AT_ONCE)):
            texts = [self._render(row, where) for where, row in chunk]
            encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            for (where, row), ids in zip(chunk, encoded, strict=True):
                if isinstance(row.prompt, str) and not self.spec.chat and ids[: len(opening)] != opening:
                    ids = opening + ids
                if not ids:
                    raise BadInput(f"{where}: the prompt has no tokens")
                yield where, Prompt(row, np.array(ids, np.int32))

    def nothing_fits(self, rows: int) -> BadInput:
        return BadInput(f"all {rows:,} prompts are longer than the {self.limit:,} tokens that fit")

    def _render(self, row: Row, where: str) -> str:
        tools = self._tools
        if isinstance(row.prompt, str):
            if not self.spec.chat:
                return row.prompt
            turns = as_turns(row.prompt)
        else:
            turns = row.prompt
            if not tools and self._shows_row_tools and are_tools(row.columns.get("tools")):
                tools = row.columns["tools"]
        is_begun = turns[-1]["role"] == "assistant"
        return render_turns(
            turns,
            self._tokenizer,
            where,
            tools=tools,
            add_generation_prompt=not is_begun,
            continue_final_message=is_begun,
        )


def render_turns(turns: list[dict[str, Any]], tokenizer: Any, where: str, **options: Any) -> str:
    if not tokenizer.chat_template:
        raise BadInput(f"{where}: this prompt needs a chat template, and the model has none")
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False, **options)
    except (TemplateError, ValueError, TypeError) as error:
        raise BadInput(f"{where}: the model's chat template refuses this prompt: {error}") from None


def opening_ids(tokenizer: Any) -> list[int]:
    """Without any closing token, such as EOS, which would end the text that the model is to continue."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)]
