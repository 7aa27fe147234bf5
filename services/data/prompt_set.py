"""Encoded rows, as the controller takes them."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from paceline.protocol.messages import Media, Row
from paceline.services.data.order import Draw, Mixture, draws


class TokenizedExample(NamedTuple):
    prompt: np.ndarray
    completions: tuple[np.ndarray, ...]
    trained: np.ndarray | None = None  # which of the completions' tokens; None is all
    shown: int = 0  # how many of its row's images and videos it has reached

    @property
    def longest(self) -> int:
        return len(self.prompt) + max(map(len, self.completions))


class Lengths(NamedTuple):
    """Lengths are in tokens. For an online algorithm, each is the prompt's."""

    prompt: int = 0
    completion: int = 0
    sequence: int = 0  # a prompt with one completion
    packed: int = 0  # a prompt with all of them

    @classmethod
    def greatest(cls, all_lengths: Iterable[Self]) -> Self:
        return cls(*map(max, zip(cls(), *all_lengths, strict=True)))


class Prompt(NamedTuple):
    row: Row
    ids: np.ndarray
    tokenized_examples: tuple[TokenizedExample, ...] = ()  # for offline algorithms, like the label
    label: bool | None = None
    media: tuple[Media, ...] = ()
    where: str = ""  # for a message about those
    is_partial: bool = False  # It is so far past the limit that only its start was tokenized.

    @property
    def lengths(self) -> Lengths:
        own = len(self.ids)
        if not self.tokenized_examples:
            return Lengths(own, own, own, own)
        return Lengths(
            own,
            max(len(ids) for tokenized in self.tokenized_examples for ids in tokenized.completions),
            max(tokenized.longest for tokenized in self.tokenized_examples),
            max(len(p.prompt) + sum(map(len, p.completions)) for p in self.tokenized_examples),
        )

    def as_bytes(self) -> bytes:
        parts = [self.ids] if not self.tokenized_examples else []
        for prompt, completions, trained, _ in self.tokenized_examples:
            parts += [prompt, *completions, *([] if trained is None else [trained])]
        files = (s if isinstance(s, bytes) else s.encode() for item in self.media for s in item.sources)
        return b"".join([*(np.append(part, -1).astype("<i4").tobytes() for part in parts), *files])


class SourceRows(NamedTuple):
    name: str
    rows: int  # that are kept
    dropped: int


class Fingerprints(NamedTuple):
    prompts: str  # changes if a resumed run would meet other prompts, or these in another order
    answers: str


@dataclass
class PromptSet:
    prompts: Sequence[Prompt] = field(default_factory=list)
    dropped: int = 0
    sources: list[SourceRows] = field(default_factory=list)
    duplicates: int = 0  # rows whose text an earlier one has
    mixture: Mixture | None = None
    shuffles: bool = True

    @cached_property
    def lengths(self) -> Lengths:
        """No row is longer."""
        return Lengths.greatest(prompt.lengths for prompt in self.prompts)

    @property
    def longest(self) -> int:
        return self.lengths.prompt

    @property
    def measured(self) -> list[int]:
        """These are the sequence lengths of all rows, or of a fair sample."""
        return [prompt.lengths.sequence for prompt in self.prompts]

    def draws(self, seed: int, start: int, count: int, group_size: int) -> list[Draw]:
        """Returns the `count` rows that follow the first `start` in the seeded order."""
        if self.mixture:
            return self.mixture.draws(seed, start, count, group_size, shuffles=self.shuffles)
        return draws(seed, len(self.prompts), start, count, group_size, shuffles=self.shuffles)

    @cached_property
    def fingerprints(self) -> Fingerprints:
        """Checkpoints hold these, so how they are computed must never change."""
        prompts, answers = hashlib.sha256(self.mixture_bytes()), hashlib.sha256()
        for prompt in self.prompts:
            prompts.update(prompt.as_bytes())
            answer = prompt.row.answer if prompt.label is None else prompt.label
            answers.update(json.dumps([answer, prompt.row.columns], sort_keys=True, default=str).encode())
        return Fingerprints(prompts.hexdigest(), answers.hexdigest())

    def mixture_bytes(self) -> bytes:
        return (
            f"{self.mixture.sizes} {' '.join(map(str, self.mixture.shares))}".encode()
            if self.mixture
            else b""
        )
