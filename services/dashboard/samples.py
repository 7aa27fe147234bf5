"""Searching and sorting one step's samples. A step may hold hundreds of MiB, so only a page is kept."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from paceline.protocol.records import SampleRecord
from paceline.protocol.redaction import redact
from paceline.protocol.rest import SampleFlag, SampleGroup, SampleList, SampleOrder
from paceline.services.run.files import last_step, records_after


class Selection(NamedTuple):
    search: str = ""
    flag: SampleFlag | None = None
    sort: SampleOrder | None = None

    def takes(self, sample: SampleRecord, flags: list[SampleFlag]) -> bool:
        if self.flag and self.flag not in flags:
            return False
        if not self.search:
            return True
        texts = list(_texts(sample.model_dump()))
        # A search that found a masked secret would spell it out, letter by letter.
        return self._is_in(texts) and self._is_in(redact(texts))

    def rank(self, sample: SampleRecord) -> float:
        """Samples without the value come last, in either direction."""
        if self.sort is None:
            return 0
        if (value := getattr(sample, self.sort.removeprefix("-"))) is None:
            return math.inf
        return -value if self.sort.startswith("-") else value

    def _is_in(self, texts: list[str]) -> bool:
        return any(self.search.casefold() in text.casefold() for text in texts)


def sample_page(path: Path, step: int | None, selection: Selection, offset: int, limit: int) -> SampleList:
    newest = last_step(path)
    if (step := newest if step is None else step) is None:
        return SampleList(step=None, last_step=None, groups=[], total=0, next=None)
    flagged: Counter[SampleFlag] = Counter()
    sizes: list[int] = []  # of all the step's groups
    matches: list[int] = []  # of those that have any

    def selected() -> Iterator[SampleGroup]:
        records = takewhile(lambda each: each.step == step, records_after(path, SampleRecord, step - 1))
        for group in _groups(records):
            is_flat = len(group) > 1 and len({each.reward for each in group} - {None}) == 1
            flags = [_flags(sample, is_flat) for sample in group]
            flagged.update(flag for own in flags for flag in own)
            sizes.append(len(group))
            if taken := [each for each, own in zip(group, flags, strict=True) if selection.takes(each, own)]:
                matches.append(len(taken))
                taken.sort(key=selection.rank)
                yield SampleGroup(samples=taken, size=len(group), no_signal=is_flat)

    best = heapq.nsmallest(offset + limit, selected(), key=lambda group: selection.rank(group.samples[0]))
    following = next(records_after(path, SampleRecord, step), None)
    return SampleList(
        step=step,
        last_step=newest,
        previous_step=last_step(path, before=step),
        next_step=following.step if following else None,
        groups=redact(best[offset:]),
        total=len(matches),
        next=offset + limit if offset + limit < len(matches) else None,
        samples=sum(sizes),
        matches=sum(matches),
        flagged=dict(flagged),
    )


def _groups(samples: Iterable[SampleRecord]) -> Iterator[list[SampleRecord]]:
    group: list[SampleRecord] = []
    for sample in samples:
        if sample.index == 0 and group:
            yield group
            group = []
        group.append(sample)
    if group:
        yield group


def _flags(sample: SampleRecord, is_flat: bool) -> list[SampleFlag]:
    holds: dict[SampleFlag, bool] = {
        "failed": sample.error is not None,
        "unscored": sample.reward is None and bool(sample.rewards),
        "unparsed": sample.unparsed,
        "truncated": sample.truncated,
        "filtered": sample.filtered,
        "no_signal": is_flat,
    }
    return [flag for flag, is_set in holds.items() if is_set]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts([item for key, item in value.items() if key not in ("role", "type", "pictures")])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
