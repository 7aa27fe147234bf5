"""Plain prompts, tools and environments all produce trajectories, and batches are made from those alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from paceline.protocol.batch import Batch, Tokens
from paceline.protocol.config.job import ENVIRONMENT_REWARD
from paceline.protocol.episodes import StepResult, Turn
from paceline.protocol.messages import Reward, Row
from paceline.services.data.rows.turns import as_turns
from paceline.services.data.tokenized_examples import shared_length


@dataclass
class Episode:
    """An episode records what happened between the model and its tools or environment."""

    opening: str = ""  # what the environment added to the prompt
    turns: list[Turn] = field(default_factory=list)  # after the prompt
    answer: str | None = None  # the last reply without its reasoning
    reward: float = 0.0  # the environment's
    seconds: float = 0.0  # in tools and the environment
    calls: int = 0
    failed_calls: int = 0
    failure: StepResult | None = None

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


@dataclass
class Trajectory:
    """Tokens are only ever appended. The four arrays have one entry for each token after the prompt."""

    prompt_ids: list[int]
    ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    logprobs: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    versions: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    loss_mask: np.ndarray = field(default_factory=lambda: np.empty(0, bool))  # true where the model sampled
    truncated: bool = False  # by a limit on tokens, turns or time
    episode: Episode | None = None  # None for a plain prompt

    @property
    def all_ids(self) -> list[int]:
        return self.prompt_ids + self.ids.tolist()

    def append_turn(self, turn: "Trajectory") -> None:
        self.ids = np.concatenate([self.ids, turn.ids])
        self.logprobs = np.concatenate([self.logprobs, turn.logprobs])
        self.versions = np.concatenate([self.versions, turn.versions])
        self.loss_mask = np.concatenate([self.loss_mask, turn.loss_mask])

    def append_observation(self, ids: list[int]) -> None:
        self.append_turn(_observation(ids))


def trajectories_of(group: Batch) -> list[Trajectory]:
    """A replica sends each group as one batch, with its prompt stored once."""
    prompt_ids, tokens = group.prompt_ids.tolist(), group.tokens
    starts = group.completion_lengths.numpy().cumsum()[:-1]
    fields = (tokens.ids, tokens.sampler_logprob, tokens.policy_version, tokens.loss_mask)
    ids, logprobs, versions, masks = (np.split(each.numpy(), starts) for each in fields)
    return [
        Trajectory(prompt_ids, ids[index], logprobs[index], versions[index], masks[index], truncated)
        for index, truncated in enumerate(group.truncated.tolist())
    ]


def group_batch(trajectories: Sequence[Trajectory], longest_prompt: int) -> Batch:
    """The batch's prompt is what all were given first, since an environment may open each differently."""
    shared = min(shared_length([each.prompt_ids for each in trajectories]), longest_prompt)
    samples = []
    for trajectory in trajectories:
        sample = _observation(trajectory.prompt_ids[shared:])
        sample.append_turn(trajectory)
        # A token that was not sampled takes the first sampled one's version, so it is never the stalest.
        sample.versions[~sample.loss_mask] = sample.versions[sample.loss_mask.argmax()]
        samples.append(sample)
    ids = torch.from_numpy(np.concatenate([each.ids for each in samples]))
    return Batch(
        prompt_ids=torch.from_numpy(np.array(trajectories[0].prompt_ids[:shared], np.int64)),
        prompt_lengths=torch.tensor([shared]),
        group_sizes=torch.tensor([len(samples)]),
        completion_lengths=torch.tensor([len(each.ids) for each in samples]),
        truncated=torch.tensor([each.truncated for each in trajectories]),
        tokens=Tokens(
            ids=ids,
            loss_mask=torch.from_numpy(np.concatenate([each.loss_mask for each in samples])),
            sampler_logprob=torch.from_numpy(np.concatenate([each.logprobs for each in samples])),
            policy_version=torch.from_numpy(np.concatenate([each.versions for each in samples])),
            batch_size=ids.shape,
        ),
    )


def as_opened(row: Row, episodes: Sequence[Episode]) -> Row:
    """Return the row with the prompt that the model saw, if all of the group's episodes began alike."""
    opening, *others = {episode.opening for episode in episodes}
    if others or not opening:
        return row
    *earlier, last = as_turns(row.prompt)
    return row.model_copy(
        update={"prompt": [*earlier, last | {"content": f"{last['content']}\n\n{opening}"}]}
    )


def _observation(ids: list[int]) -> Trajectory:
    zeros = np.zeros(len(ids), np.int32)
    return Trajectory([], np.array(ids, np.int64), zeros.astype(np.float32), zeros, zeros.astype(bool))
