"""A retry says that an earlier attempt at its request failed, but not which of several equal ones."""

from dataclasses import dataclass, field

from paceline.services.controller.rollout.gateway.recorder import Sampled


@dataclass(eq=False)
class Attempt:
    is_retry: bool
    body_hash: int | None = None  # None if it was refused unread
    choices: list[Sampled] = field(default_factory=list)

    @property
    def has_failed(self) -> bool:
        return not any(each.is_received for each in self.choices)

    def mark_lost(self) -> None:
        for each in self.choices:
            each.is_received = False


def mark_retried_as_lost(attempts: list[Attempt]) -> None:
    """Each retry repeats one earlier attempt: one that is known to have failed, or else the latest."""
    unrepeated: list[Attempt] = []
    for attempt in attempts:
        if attempt.is_retry and attempt.body_hash is not None:
            equal = [each for each in unrepeated if each.body_hash == attempt.body_hash]
            failed = [each for each in equal if each.has_failed]
            unread = [each for each in unrepeated if each.body_hash is None]
            if candidates := failed or unread or equal:
                unrepeated.remove(repeated := candidates[-1])
                repeated.mark_lost()
        unrepeated.append(attempt)
