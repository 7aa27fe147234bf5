"""RLOO: each sample is judged against the mean of the others in its group."""

from paceline.workers.algorithms.online.grpo import centred


def leave_one_out(rewards: list[float]) -> list[float]:
    others = max(1, len(rewards) - 1)
    return [offset * len(rewards) / others for offset in centred(rewards)]
