"""Samples that cannot be scored get a penalty and a logged traceback, and too many end the job."""

import hashlib
import re
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

from paceline.protocol.config.rewards import OnFailure
from paceline.protocol.errors import JobFailed
from paceline.protocol.messages import Reward
from paceline.protocol.redaction import redact

NO_VALUE = "no reward gave any sample a number; does one lack its `return`?"
WINDOW = 32  # samples; a smaller step is judged with those before it
TRACEBACK_LOG = "reward-errors.log"
_MOST_TRACEBACKS = 1000
_FRAME = re.compile(r'^ +File "(?!<).*$', re.MULTILINE)  # Frames in `<string>` are a sample's own code.
_HEADER = re.compile(r"^=== (\w{16}), first at step ", re.MULTILINE)


def floor_of(totals: Iterable[float | None]) -> float:
    return min([0.0, *(total for total in totals if total is not None)])


def penalized(rewards: Sequence[Reward], on_failure: OnFailure) -> list[Reward]:
    """A sample that broke its grader does no better than any of the others, nor than its own other parts."""
    if on_failure == "skip":
        return list(rewards)
    floor = floor_of(reward.total for reward in rewards if not reward.is_at_fault)
    return [
        reward.model_copy(update={"total": min(floor, reward.partial_total)})
        if reward.is_at_fault
        else reward
        for reward in rewards
    ]


def mean_over_all(totals: Sequence[float | None], floor: float) -> float | None:
    """Unscored samples count as `floor`, since leaving them out would flatter the mean."""
    if all(total is None for total in totals):
        return None
    return sum(floor if total is None else total for total in totals) / len(totals)


class FailureWatch:
    def __init__(self, max_share: float) -> None:
        self._max_share, self._latest = max_share, deque[Reward](maxlen=WINDOW)

    def check(self, rewards: Sequence[Reward]) -> None:
        self._latest.extend(rewards)
        judged = rewards if len(rewards) >= WINDOW else self._latest
        failed = [reward for reward in judged if reward.error]
        if len(judged) >= WINDOW and len(failed) >= self._max_share * len(judged):
            limit = f"scoring.max_failure_share: {self._max_share:g}"
            raise failure(
                f"{len(failed)} of the last {len(judged)} samples failed to score ({limit})", failed[-1]
            )


class TracebackLog:
    """It holds each distinct traceback once, across resumes. Messages quote samples, so they do not count."""

    def __init__(self, logs: Path) -> None:
        self._path = logs / TRACEBACK_LOG
        self._seen = set(
            _HEADER.findall(self._path.read_text("utf-8", "replace")) if self._path.exists() else ()
        )

    def add(self, step: int, rewards: Iterable[Reward]) -> None:
        for reward in rewards:
            if not reward.error or len(self._seen) >= _MOST_TRACEBACKS:
                continue
            if (key := _fingerprint(reward.error, reward.traceback or "")) not in self._seen:
                self._seen.add(key)
                entry = f"=== {key}, first at step {step}: {reward.error}\n{reward.traceback or ''}"
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(f"{redact(entry).rstrip()}\n\n")


def failure(summary: str, example: Reward) -> JobFailed:
    return JobFailed(f"{summary}: {example.error}\n{example.traceback or ''}".rstrip())


def _fingerprint(error: str, traceback: str) -> str:
    cause = re.sub(r"\d[\d,]*", "", error.partition(": ")[0])  # such as "reward 'f' raised KeyError"
    return hashlib.sha256("\n".join([cause, *_FRAME.findall(traceback)]).encode()).hexdigest()[:16]
