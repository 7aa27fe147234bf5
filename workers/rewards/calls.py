"""These are a reward's inputs and outcomes. As plain tuples, they keep a reward process's imports few."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from paceline.protocol.config.rewards import RewardSpec

Turns = list[dict[str, Any]]


class Context(NamedTuple):
    """Rewards know this much of their job."""

    steps: int = 1
    max_new_tokens: int | None = None
    seconds: float = 60
    has_environment: bool = False


class Sample(NamedTuple):
    completion: str
    completion_ids: list[int]
    truncated: bool
    turns: Turns | None = None
    answer_part: str = ""  # of the completion; it is empty where the reasoning never closed
    attributes: Mapping[str, Any] | None = None  # of its environment, as the episode left it

    def as_turns(self) -> Turns:
        return [{"role": "assistant", "content": self.completion}] if self.turns is None else self.turns


class RewardGroup(NamedTuple):
    """It holds a dataset row with some of its samples."""

    prompt: str | Turns
    answer: str | None
    columns: dict[str, Any]
    samples: list[Sample]
    step: int = 0
    as_written: Mapping[str, Any] = {}
    chat: bool = False  # A text prompt was sent as a user's turn.

    def only(self, places: Sequence[int]) -> Self:
        return self._replace(samples=[self.samples[place] for place in places])


class Outcome(NamedTuple):
    """It is the result of one reward for one sample."""

    value: float | None = None  # None without an error: the reward does not apply
    extras: Mapping[str, float] = {}
    unparsed: bool = False
    error: str | None = None  # follows the reward's name in a sentence
    traceback: str | None = None
    timed_out: bool = False
    is_at_fault: bool = True  # for the error. A sample is not to blame for an outage.
    applies: bool = True  # If not, the other rewards are summed in spite of the error.

    @classmethod
    def of_timeout(cls, seconds: float, traceback: str | None) -> Self:
        error = f"timed out after {seconds:g} s (scoring.seconds)"
        return cls(error=error, traceback=traceback, timed_out=True)


class Outage(Exception):
    """A reward could not do its work, for a reason that lies outside the sample."""


class Unparsed(float):
    """A built-in reward gives this 0 where it finds no answer."""


UNPARSED = Unparsed(0)


class CallTraits(NamedTuple):
    """They say how a loaded reward is to be called."""

    takes_group: bool
    is_async: bool
    seconds: float  # for each sample of a call

    def limit_for(self, group: RewardGroup) -> float:
        return self.seconds * len(group.samples)


class Load(NamedTuple):
    """A reward process gets this first. It answers with each reward's traits, or with why it cannot."""

    rewards: list[RewardSpec]
    context: Context
    overlaps: bool


class Call(NamedTuple):
    reward: int
    group: RewardGroup
