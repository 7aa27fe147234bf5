"""From examples to token ids, and which of them are trained.

Prompt and completion are always encoded together, as a model meets them: a token may span their border.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from protocol.algorithms.base import RowKind
from protocol.errors import BadInput
from protocol.job import DataSpec
from protocol.messages import Row
from services.data.examples import Example
from services.data.prompt_set import Passage, Prompt
from services.data.prompts import Encoder, opening_ids, render_turns
from services.data.records import Turns
from services.data.turns import Tools

Ids = list[int]
_MARK = "paceline_said"


class ExampleEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._opening = tokenizer, opening_ids(tokenizer)

    def sequences(self, example: Example, where: str) -> tuple[Ids, list[Ids]]:
        """The prompt alone, and with each completion. Text ends in EOS; a template ends its own turns."""
        prompt, completions, _, tools, _ = example
        if not isinstance(prompt, str):
            asked, *wholes = self._encode(*self._continued(prompt, completions, tools, where))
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
                *self._continued(turns[:place], [[turns[place]]], example.tools, where)
            )
            if after[: len(current)] != current:
                passages.append(_masked_passage(current, trained))
                trained = trained[:0]
            start = max(1, len(trained), shared_length([before, after]))
            if start >= len(after):
                raise BadInput(f"{where}: the model's chat template writes nothing for turn {place + 1}")
            current, trained = after, np.append(trained, np.arange(len(trained), len(after)) >= start)
        return [*passages, _masked_passage(current, trained)]

    def _continued(self, prompt: Turns, replies: list[Turns], tools: Tools | None, where: str) -> list[str]:
        """The prompt as the model meets it, then that with each reply."""
        asked = self._render(prompt, tools, where, opens=True)
        wholes = [self._render(prompt + reply, tools, where) for reply in replies]
        if all(whole.startswith(asked) for whole in wholes):
            return [asked, *wholes]
        # Mistral's template puts the system prompt into the last turn, and drops it once a reply follows.
        marked = [*prompt[:-1], prompt[-1] | {"content": _MARK}]
        _, is_shown, opening = self._render(marked, tools, where, opens=True).rpartition(_MARK)
        endings = [self._render(marked + reply, tools, where).rpartition(_MARK) for reply in replies]
        if not (is_shown and asked.endswith(opening) and all(mark for _, mark, _ in endings)):
            return [asked, *wholes]
        return [asked, *(asked.removesuffix(opening) + ending for *_, ending in endings)]

    def _render(self, turns: Turns, tools: Tools | None, where: str, *, opens: bool = False) -> str:
        return render_turns(turns, self._tokenizer, where, tools=tools, add_generation_prompt=opens)

    def _encode(self, *texts: str) -> list[Ids]:
        return self._tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]


class PassageEncoder(Encoder):
    def __init__(self, kind: RowKind, tokenizer: Any, spec: DataSpec, limit: int) -> None:
        super().__init__(spec, spec.max_prompt_tokens or limit, limit)
        encoder = ExampleEncoder(tokenizer)
        self._passages = encoder.assistant_turns if kind == "completion" else encoder.whole_completions

    def encode(self, rows: Iterable[tuple[str, Example]]) -> Iterator[tuple[str, Prompt]]:
        for where, example in rows:
            passages = tuple(self._passages(example, where))
            yield where, Prompt(Row(prompt=example.prompt), passages[0].prompt, passages, example.label)

    def nothing_fits(self, rows: int) -> BadInput:
        return BadInput(f"all {rows:,} rows are too long: at most {self.limit:,} tokens fit")


def shared_length(sequences: Sequence[Ids]) -> int:
    first, last = min(sequences), max(sequences)  # All others lie between these two.
    return next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def _passage(wholes: list[Ids], shared: int, trained: np.ndarray | None = None) -> Passage:
    completions = tuple(np.array(ids[shared:], np.int32) for ids in wholes)
    return Passage(np.array(wholes[0][:shared], np.int32), completions, trained)


def _masked_passage(ids: Ids, trained: np.ndarray) -> Passage:
    first = int(trained.argmax())
    return _passage([ids], first, None if trained[first:].all() else trained[first:])
