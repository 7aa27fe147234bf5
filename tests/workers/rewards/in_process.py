"""Rewards are called in this process, which starts faster than the pool that jobs use."""

from paceline.workers.rewards.calls import Context
from paceline.workers.rewards.function import load_rewards
from paceline.workers.rewards.scorer import combined, group_of


class Scorer:
    def __init__(self, specs, context=None):
        self._specs, self.functions = specs, load_rewards(specs, context or Context())

    def score(self, request):
        group = group_of(request)
        alone = [group.only([place]) for place in range(len(group.samples))]
        outcomes = [
            [
                each
                for part in ([group] if function.traits.takes_group else alone)
                for each in function.call(part)
            ]
            for function in self.functions
        ]
        return combined(self._specs, outcomes, len(group.samples))
