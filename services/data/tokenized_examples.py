"""From examples to token ids, and which of them are trained.

Prompt and completion are always encoded together, as a model meets them: a token may span their border.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from paceline.protocol.config.algorithms.base import RowKind
from paceline.protocol.config.data import DataSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.services.data.chat.format import ChatFormat, Ids
from paceline.services.data.prompt_set import Prompt, TokenizedExample
from paceline.services.data.prompts import Encoder, opening_ids, overlong_start
from paceline.services.data.rows.examples import Example
from paceline.services.data.rows.turns import is_trained


class Overlong(Exception):
    def __init__(self, start: Ids) -> None:
        self.start = start


class ExampleEncoder:
    def __init__(self, chat: ChatFormat, limit: int, *, generates: bool = True) -> None:
        """It raises `Overlong` for a row that is far past the limit. All but reward models generate."""
        self._chat, self._limit, self._generates = chat, limit, generates
        self._opening = opening_ids(chat.tokenizer)

    def sequences(self, example: Example, where: str) -> list[Ids]:
        """Encodes the prompt with each completion, as a reward model reads them."""
        if isinstance(example.prompt, str):
            return self._of_text(example)[1]
        _, *wholes = self._chat.render_replies(
            example.prompt, example.completions, where, example.tools, example.options
        )
        return self._encode(*wholes)

    def whole_completions(self, example: Example, where: str) -> list[TokenizedExample]:
        """All that follows the prompt is trained."""
        asked, wholes = (
            self._of_text(example) if isinstance(example.prompt, str) else self._of_turns(example, where)
        )
        has_own_prompt = example.prompt or len(wholes) == 1
        shared = max(1, shared_length([asked, *wholes] if has_own_prompt else wholes))
        shared = min(shared, min(map(len, wholes)) - 1, shared_length(wholes))
        if not shared:
            raise BadInput(
                f"{where}: the row is one token long, or its two sides differ in their first token"
            )
        return [_tokenized_example(wholes, shared)]

    def assistant_turns(self, example: Example, where: str) -> list[TokenizedExample]:
        """Each is trained after what the model would see before it.

        A template may rewrite earlier turns, as Qwen3's drops their reasoning. A new sequence starts there.
        """
        if isinstance(example.prompt, str):
            return self.whole_completions(example, where)
        turns, tokenized_examples = example.prompt + example.completions[0], []
        current: Ids = []
        trained = np.zeros(0, bool)
        for place in (i for i in range(len(example.prompt), len(turns)) if is_trained(turns[i])):
            before, after = self._encode(
                *self._chat.render_trained(
                    turns[:place],
                    [turns[place]],
                    f"{where}, turn {place + 1}",
                    example.tools,
                    example.options,
                )
            )
            if after[: len(current)] != current:
                tokenized_examples.append(_masked_example(current, trained))
                trained = trained[:0]
            start = max(1, len(trained), shared_length([before, after]))
            if start >= len(after):
                raise BadInput(f"{where}: the model's chat template writes nothing for turn {place + 1}")
            current, trained = after, np.append(trained, np.arange(len(trained), len(after)) >= start)
        return [*tokenized_examples, _masked_example(current, trained)]

    def _of_text(self, example: Example) -> tuple[Ids, list[Ids]]:
        """Encodes the prompt alone, and with each completion and EOS."""
        prompt, opening, eos = str(example.prompt), self._opening, self._chat.tokenizer.eos_token_id
        asked, *wholes = (
            ids if ids[: len(opening)] == opening else opening + ids
            for ids in self._encode(prompt, *(prompt + completion for completion in example.completions))
        )
        return asked, [ids if eos is None or ids[-1:] == [eos] else [*ids, eos] for ids in wholes]

    def _of_turns(self, example: Example, where: str) -> tuple[Ids, list[Ids]]:
        assert not isinstance(example.prompt, str)
        wholes = []
        for reply in example.completions:
            if any(turn["role"] == "assistant" and not is_trained(turn) for turn in reply):
                raise BadInput(
                    f"{where}: this algorithm trains a completion whole, so no turn of it takes weight 0"
                )
            asked, whole = self._chat.render_trained(
                example.prompt, reply, where, example.tools, example.options, generates=self._generates
            )
            wholes.append(whole)
        asked_ids, *whole_ids = self._encode(asked, *wholes)
        return asked_ids, whole_ids

    def _encode(self, *texts: str) -> list[Ids]:
        for text in texts:
            if start := overlong_start(self._chat, text, self._limit):
                raise Overlong(start)
        return self._chat.encode(*texts)


class OfflineEncoder(Encoder):
    def __init__(
        self, kind: RowKind, chat: ChatFormat, spec: DataSpec, limit: int, *, generates: bool = True
    ) -> None:
        super().__init__(spec, spec.max_prompt_tokens or limit, limit)
        encoder = ExampleEncoder(chat, limit, generates=generates)
        self._tokenize = encoder.assistant_turns if kind == "completion" else encoder.whole_completions

    def encode(self, rows: Iterable[tuple[str, Example]]) -> Iterator[tuple[str, Prompt]]:
        for where, example in rows:
            try:
                tokenized_examples, is_partial = tuple(self._tokenize(example, where)), False
            except Overlong as overlong:
                tokenized_examples, is_partial = (_tokenized_example([overlong.start], 1),), True
            row = Row(prompt=example.prompt)
            yield (
                where,
                Prompt(
                    row,
                    tokenized_examples[0].prompt,
                    tokenized_examples,
                    example.label,
                    is_partial=is_partial,
                ),
            )

    def nothing_fits(self, rows: int) -> BadInput:
        return BadInput(f"all {rows:,} rows are too long: at most {self.limit:,} tokens fit")


def shared_length(sequences: Sequence[Ids]) -> int:
    first, last = min(sequences), max(sequences)  # All others lie between these two.
    return next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def _tokenized_example(wholes: list[Ids], shared: int, trained: np.ndarray | None = None) -> TokenizedExample:
    completions = tuple(np.array(ids[shared:], np.int32) for ids in wholes)
    return TokenizedExample(np.array(wholes[0][:shared], np.int32), completions, trained)


def _masked_example(ids: Ids, trained: np.ndarray) -> TokenizedExample:
    first = int(trained.argmax())
    return _tokenized_example([ids], first, None if trained[first:].all() else trained[first:])
