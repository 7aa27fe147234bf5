"""From rows to token ids. `passages` does the same for rows with given completions."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from protocol.errors import BadInput
from protocol.job import DataSpec
from protocol.messages import Row
from services.data.order import Draw, draws


class Passage(NamedTuple):
    prompt: np.ndarray
    completions: tuple[np.ndarray, ...]
    trained: np.ndarray | None = None  # which of the completions' tokens; None is all

    @property
    def longest(self) -> int:
        return len(self.prompt) + max(map(len, self.completions))


class Prompt(NamedTuple):
    row: Row
    ids: np.ndarray
    passages: tuple[Passage, ...] = ()  # for offline algorithms, like the label
    label: bool | None = None

    def as_bytes(self) -> bytes:
        parts = [self.ids] if not self.passages else []
        for prompt, completions, trained in self.passages:
            parts += [prompt, *completions, *([] if trained is None else [trained])]
        return b"".join(np.append(part, -1).astype("<i4").tobytes() for part in parts)


@dataclass
class PromptSet:
    prompts: list[Prompt] = field(default_factory=list)
    dropped: int = 0

    @property
    def longest(self) -> int:
        return max((len(prompt.ids) for prompt in self.prompts), default=0)

    def draws(self, seed: int, start: int, count: int, group_size: int) -> list[Draw]:
        """The `count` rows that follow the first `start` in the seeded order."""
        return draws(seed, len(self.prompts), start, count, group_size)

    @cached_property
    def fingerprint(self) -> str:
        """Changes if a resumed run would meet other prompts, or these in another order."""
        digest = hashlib.sha256()
        for prompt in self.prompts:
            digest.update(prompt.as_bytes())
        return digest.hexdigest()

    @cached_property
    def answers_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for prompt in self.prompts:
            answer = prompt.row.answer if prompt.label is None else prompt.label
            digest.update(json.dumps([answer, prompt.row.columns], sort_keys=True, default=str).encode())
        return digest.hexdigest()


def encode_prompts(
    rows: Iterable[tuple[str, Row]],
    tokenizer: Any,
    spec: DataSpec,
    limit: int,
    tools: list[dict[str, Any]] | None = None,
) -> PromptSet:
    result, rows = PromptSet(), iter(rows)
    # Text gets whatever the tokenizer puts in front. A template writes its own special tokens.
    opening = opening_ids(tokenizer)
    while chunk := list(islice(rows, 1024)):
        texts = [_render(row, tokenizer, spec, where, tools) for where, row in chunk]
        encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        for (where, row), ids in zip(chunk, encoded, strict=True):
            if isinstance(row.prompt, str) and not spec.chat and ids[: len(opening)] != opening:
                ids = opening + ids
            if not ids:
                raise BadInput(f"{where}: the prompt has no tokens")
            if len(ids) <= limit:
                result.prompts.append(Prompt(row, np.array(ids, np.int32)))
            elif spec.overlong == "drop":
                result.dropped += 1
            else:
                raise BadInput(
                    f"{where}: the prompt has {len(ids):,} tokens, and at most {limit:,} fit; "
                    "set data.overlong: drop to leave such rows out"
                )
    if result.dropped and not result.prompts:
        raise BadInput(f"all {result.dropped:,} prompts are longer than the {limit:,} tokens that fit")
    return result


def _render(row: Row, tokenizer: Any, spec: DataSpec, where: str, tools: list[dict[str, Any]] | None) -> str:
    if isinstance(row.prompt, str) and not spec.chat:
        return row.prompt
    turns = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    is_begun = turns[-1]["role"] == "assistant"
    return render_turns(
        turns,
        tokenizer,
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
