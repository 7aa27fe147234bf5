"""Sets that would take minutes to tokenize. Their rows are encoded as they are drawn.

A token takes at least one byte, so a row's bytes and what the chat template adds to rows of its form bound
its tokens. Only rows whose bound passes a limit need the tokenizer before the job starts.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import overload

import numpy as np

from paceline.protocol.errors import BadInput
from paceline.services.data.order import sample_rows
from paceline.services.data.prompt_set import Fingerprints, Lengths, Prompt, PromptSet
from paceline.services.data.prompts import Encoder
from paceline.services.data.rows.length_bounds import without_text
from paceline.services.data.rows.store import RowStore

# Checkpoints hold a digest of the sample, so these two must never change.
_SAMPLED_ROWS, _SAMPLE_SEED = 1000, 0
_LONGEST_ROWS, _LONGEST_BYTES = 1000, 2**21  # that are encoded only to tighten the bound
_SLACK = 4  # tokens for each turn, where its text meets the template's


class EncodedOnDemand(Sequence[Prompt]):
    def __init__(self, store: RowStore, rows: np.ndarray, encoder: Encoder, bound: Lengths) -> None:
        self._store, self._rows, self._encoder, self._bound = store, rows, encoder, bound

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        if isinstance(index, slice):
            return list(self._encode(self._rows[index]))
        return next(self._encode([self._rows[index]]))

    def __iter__(self) -> Iterator[Prompt]:
        return self._encode(self._rows)

    def _encode(self, rows: Iterable[int]) -> Iterator[Prompt]:
        for where, prompt in self._encoder.encode(self._store.select(rows)):
            if any(own > most for own, most in zip(prompt.lengths, self._bound, strict=True)):
                raise BadInput(
                    f"{where}: the chat template or the tokenizer makes {prompt.lengths.packed:,} tokens of "
                    "this row, more than its bytes led Paceline to plan for; shorten or remove the row"
                )
            yield prompt


@dataclass(kw_only=True)
class LargePromptSet(PromptSet):
    bound: Lengths
    sample: list[Prompt]
    text_digest: bytes  # of the rows that are kept
    content_checksum: str

    @property
    def lengths(self) -> Lengths:
        return self.bound

    @property
    def measured(self) -> list[int]:
        return [prompt.lengths.sequence for prompt in self.sample]

    @cached_property
    def fingerprints(self) -> Fingerprints:
        """They cover all text, and the sample's tokens, which another tokenizer or template would change."""
        tokens = b"".join(prompt.as_bytes() for prompt in self.sample)
        digest = hashlib.sha256(self.mixture_bytes() + self.text_digest + tokens).hexdigest()
        return Fingerprints(f"text:{digest}", self.content_checksum)


def encode_large(
    store: RowStore, is_wanted: np.ndarray, encoder: Encoder, budget: int
) -> tuple[PromptSet, np.ndarray]:
    """Also returns which rows are kept. Above `budget`, lengths are exact, so no bound refuses a job."""
    added = _added_tokens(store, encoder)
    prompt_bounds = np.frombuffer(store.prompt_bytes, np.int32) + added
    bounds = np.frombuffer(store.row_bytes, np.int32) + added
    is_encoded = (prompt_bounds > encoder.prompt_limit) | (bounds > min(encoder.limit, budget))
    is_encoded[_longest(np.where(is_encoded, 0, bounds))] = True

    is_kept, exact = is_wanted.copy(), Lengths()
    rows = np.flatnonzero(is_encoded & is_wanted)
    for row, prompt in zip(rows, encoder.fitting(store.select(rows)), strict=True):
        if prompt is None:
            is_kept[row] = False
        else:
            exact = Lengths.greatest([exact, prompt.lengths])
    if not len(kept := np.flatnonzero(is_kept)):
        raise encoder.nothing_fits(len(store))
    prompt_bound, bound = (int(each.max(where=~is_encoded, initial=0)) for each in (prompt_bounds, bounds))
    lengths = Lengths.greatest([exact, Lengths(prompt_bound, bound, bound, bound)])

    prompts = EncodedOnDemand(store, kept, encoder, lengths)
    sampled = kept[sample_rows(_SAMPLE_SEED, len(kept), _SAMPLED_ROWS)]
    keys = np.frombuffer(store.keys, np.uint64)[kept]
    prompt_set = LargePromptSet(
        prompts,
        int(is_wanted.sum()) - len(kept),
        bound=lengths,
        sample=list(EncodedOnDemand(store, sampled, encoder, lengths)),
        text_digest=hashlib.sha256(keys.tobytes()).digest() + store.form_digest.digest(),
        content_checksum=f"{store.content_checksum:08x}",
    )
    return prompt_set, is_kept


def _added_tokens(store: RowStore, encoder: Encoder) -> np.ndarray:
    """Counts what the template adds to each row. One that refuses an order of roles does so here."""
    _, firsts, forms = np.unique(np.frombuffer(store.forms, np.int64), return_index=True, return_inverse=True)
    added = np.zeros(len(firsts), np.int64)
    for form in firsts.argsort():
        where, item = store[int(firsts[form])]
        ((_, prompt),) = encoder.encode([(where, without_text(item))])
        parts = [item.prompt, *getattr(item, "completions", ())]
        added[form] = prompt.lengths.packed + _SLACK * sum(1 if isinstance(p, str) else len(p) for p in parts)
    return added[forms]


def _longest(bounds: np.ndarray) -> np.ndarray:
    rows = (-bounds).argsort(kind="stable")[:_LONGEST_ROWS]
    return rows[: np.searchsorted(bounds[rows].cumsum(), _LONGEST_BYTES) + 1]
