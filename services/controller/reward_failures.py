"""Stopping a job whose samples cannot be scored."""

from collections import deque
from collections.abc import Sequence

from protocol.errors import JobFailed
from protocol.messages import Reward

NO_VALUE = "no reward gave any sample a number; does one lack its `return`?"
WINDOW = 32  # samples; a smaller step is judged with those before it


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


def failure(summary: str, example: Reward) -> JobFailed:
    return JobFailed(f"{summary}: {example.error}\n{example.traceback or ''}".rstrip())
