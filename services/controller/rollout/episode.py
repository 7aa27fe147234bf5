"""One episode's tokens and turns. Tokens are only ever appended, and only sampled ones are trained."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from paceline.protocol.batch import Batch, Completion
from paceline.protocol.config.job import ENVIRONMENT_REWARD
from paceline.protocol.episodes import StepResult, Turn
from paceline.protocol.messages import Reward, Row
from paceline.services.data.rows.turns import as_turns
from paceline.services.data.tokenized_examples import shared_length


@dataclass
class Episode:
    ids: list[int]  # with the prompt, like the next two
    logprobs: list[float]
    versions: list[int | None]  # None for a token that was given
    opening: str = ""  # what the environment added to the prompt
    turns: list[Turn] = field(default_factory=list)  # after the prompt
    is_cut: bool = False  # by a limit on tokens, turns or time
    reward: float = 0.0  # the environment's
    seconds: float = 0.0  # in tools and the environment
    calls: int = 0
    failed_calls: int = 0
    failure: StepResult | None = None

    @classmethod
    def after(cls, prompt: list[int]) -> "Episode":
        return cls(list(prompt), [0.0] * len(prompt), [None] * len(prompt))

    def add_sampled(self, turn: Batch) -> None:
        self.ids += turn.tokens.ids.tolist()
        self.logprobs += turn.tokens.sampler_logprob.tolist()
        self.versions += turn.tokens.policy_version.tolist()

    def add_given(self, ids: list[int]) -> None:
        self.ids += ids
        self.logprobs += [0.0] * len(ids)
        self.versions += [None] * len(ids)

    @property
    def replies(self) -> list[str]:
        return [turn["content"] for turn in self.turns if turn["role"] == "assistant"]

    def environment_reward(self) -> Reward:
        if self.failure:
            return Reward(
                total=None,
                partial_total=self.reward,
                parts={ENVIRONMENT_REWARD: None},
                error=self.failure.error,
                traceback=self.failure.traceback,
                # Before its first turn, the model has done nothing.
                is_at_fault=self.failure.is_at_fault and bool(self.turns),
            )
        return Reward(total=self.reward, parts={ENVIRONMENT_REWARD: self.reward})


def episode_group(episodes: Sequence[Episode], longest_prompt: int) -> Batch:
    """Its prompt is what all episodes were given first. An environment may have begun each differently."""
    starts = [episode.ids[: _given(episode)] for episode in episodes]
    shared = min(shared_length(starts), longest_prompt, min(len(episode.ids) for episode in episodes) - 1)
    completions, is_sampled = [], []
    for episode in episodes:
        versions = episode.versions[shared:]
        oldest = next((version for version in versions if version is not None), 0)
        filled = [oldest if version is None else version for version in versions]
        completions.append(
            Completion(episode.ids[shared:], episode.logprobs[shared:], filled, episode.is_cut)
        )
        is_sampled += [version is not None for version in versions]
    batch = Batch.of_group(episodes[0].ids[:shared], completions)
    batch.tokens.loss_mask = torch.tensor(is_sampled)
    return batch


def as_opened(row: Row, episodes: Sequence[Episode]) -> Row:
    """With the prompt that the model saw, if all of the group's episodes began alike."""
    opening, *others = {episode.opening for episode in episodes}
    if others or not opening:
        return row
    *earlier, last = as_turns(row.prompt)
    return row.model_copy(
        update={"prompt": [*earlier, last | {"content": f"{last['content']}\n\n{opening}"}]}
    )


def _given(episode: Episode) -> int:
    sampled = (place for place, version in enumerate(episode.versions) if version is not None)
    return next(sampled, len(episode.ids))
