"""Rewards for own_reward.yaml. Each names the fields that it wants; docs/rewards.md lists them."""

import re


def closeness(completion: str, answer: str) -> float:
    """1 for the right age, falling to 0 at ten years off."""
    number = re.search(r"\d+", completion)
    # Not None: that would leave the sample out, and nothing would discourage answers without a number.
    return max(0.0, 1 - abs(int(number[0]) - int(answer)) / 10) if number else 0.0


def only_a_number(completion: str) -> bool:
    return completion.strip().removesuffix(".").isdecimal()
