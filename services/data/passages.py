"""From examples to token ids, and which of them are trained.

Prompt and completion are always encoded together, as a model meets them: a token may span their border.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from protocol.algorithms.base import RowKind
from protocol.errors import BadInput
from protocol.job import DataSpec
from protocol.messages import Row
from services.data.examples import Example
from services.data.prompts import Passage, Prompt, PromptSet, opening_ids, render_turns

Ids = list[int]


class ExampleEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._opening = tokenizer, opening_ids(tokenizer)

    def sequences(self, example: Example, where: str) -> tuple[Ids, list[Ids]]:
        """The prompt alone, and with each completion. Text ends in EOS; a template ends its own turns."""
        prompt, completions, _ = example
        if not isinstance(prompt, str):
            asked, *wholes = self._encode(
                self._render(prompt, where, opens=True),
                *(self._render(prompt + c, where) for c in completions),
            )
            return asked, wholes
        opening, eos = self._opening, self._tokenizer.eos_token_id
        asked, *wholes = (
            ids if ids[: len(opening)] == opening else opening + ids
            for ids in self._encode(prompt, *(prompt + completion for completion in completions))
        )
        return asked, [ids if eos is None or ids[-1:] == [eos] else [*ids, eos] for ids in wholes]

    def whole_completions(self, example: Example, where: str) -> list[Passage]:
        """All that follows the prompt is trained."""
        asked, wholes = self.sequences(example, where)
        has_own_prompt = example.prompt or len(wholes) == 1
        shared = max(1, shared_length([asked, *wholes] if has_own_prompt else wholes))
        shared = min(shared, min(map(len, wholes)) - 1, shared_length(wholes))
        if not shared:
            raise BadInput(
                f"{where}: the row is one token long, or its two sides differ in their first token"
            )
        return [_passage(wholes, shared)]

    def assistant_turns(self, example: Example, where: str) -> list[Passage]:
        """Each is trained after what the model would see before it.

        A template may rewrite earlier turns, as Qwen3's drops their reasoning. A new passage starts there.
        """
        if isinstance(example.prompt, str):
            return self.whole_completions(example, where)
        turns, passages = example.prompt + example.completions[0], []
        replies = [i for i in range(len(example.prompt), len(turns)) if turns[i]["role"] == "assistant"]
        current: Ids = []
        trained = np.zeros(0, bool)
        for place in replies:
            before, after = self._encode(
                self._render(turns[:place], where, opens=True), self._render(turns[: place + 1], where)
            )
            if after[: len(current)] != current:
                passages.append(_masked_passage(current, trained))
                trained = trained[:0]
            start = max(1, len(trained), shared_length([before, after]))
            if start >= len(after):
                raise BadInput(f"{where}: the model's chat template writes nothing for turn {place + 1}")
            current, trained = after, np.append(trained, np.arange(len(trained), len(after)) >= start)
        return [*passages, _masked_passage(current, trained)]

    def _render(self, turns: list[dict[str, Any]], where: str, *, opens: bool = False) -> str:
        return render_turns(turns, self._tokenizer, where, add_generation_prompt=opens)

    def _encode(self, *texts: str) -> list[Ids]:
        return self._tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]


def encode_examples(
    examples: Iterable[tuple[str, Example]], kind: RowKind, tokenizer: Any, spec: DataSpec, limit: int
) -> PromptSet:
    result, encoder = PromptSet(), ExampleEncoder(tokenizer)
    encode = encoder.assistant_turns if kind == "completion" else encoder.whole_completions
    for where, example in examples:
        passages = tuple(encode(example, where))
        prompt = Prompt(Row(prompt=example.prompt), passages[0].prompt, passages, example.label)
        sizes = {
            "the row": (max(passage.longest for passage in passages), limit),
            "the prompt": (len(prompt.ids), spec.max_prompt_tokens or limit),
        }
        excess = [
            f"{part} has {n:,} tokens, and at most {most:,} fit"
            for part, (n, most) in sizes.items()
            if n > most
        ]
        if not excess:
            result.prompts.append(prompt)
        elif spec.overlong == "drop":
            result.dropped += 1
        else:
            raise BadInput(f"{where}: {excess[0]}; set data.overlong: drop to leave such rows out")
    if result.dropped and not result.prompts:
        raise BadInput(f"all {result.dropped:,} rows are too long: at most {limit:,} tokens fit")
    return result


def shared_length(sequences: Sequence[Ids]) -> int:
    first, last = min(sequences), max(sequences)  # All others lie between these two.
    return next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def _passage(wholes: list[Ids], shared: int, trained: np.ndarray | None = None) -> Passage:
    completions = tuple(np.array(ids[shared:], np.int32) for ids in wholes)
    return Passage(np.array(wholes[0][:shared], np.int32), completions, trained)


def _masked_passage(ids: Ids, trained: np.ndarray) -> Passage:
    first = int(trained.argmax())
    return _passage([ids], first, None if trained[first:].all() else trained[first:])
