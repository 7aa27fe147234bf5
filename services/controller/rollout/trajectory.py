"""Plain prompts, tools, environments and agents all produce trajectories. Batches are made from those."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from paceline.protocol.batch import Completion, joined_routes, split_routes
from paceline.protocol.config.job import AGENT_REWARD, ENVIRONMENT_REWARD
from paceline.protocol.episodes import AgentResult, StepResult, Turn
from paceline.protocol.messages import Reward, Row
from paceline.services.data.rows.turns import as_turns

FinishReason = Literal["stop", "length", "tool_calls"]
_NO_IDS = np.zeros(0, np.int32)


class CallRecord(NamedTuple):
    """This records one reply of the model, and what it was asked."""

    parent: int | None  # the call that this one extends
    messages: list[Turn]  # that follow the parent's reply; without a parent, the whole prompt
    reply: Turn
    prompt_tokens: int
    sampled_tokens: int
    finish_reason: FinishReason
    branch: int | None  # that trains the reply; None if the agent never got it


@dataclass
class Episode:
    """An episode records what happened between the model and its tools, environment or agent."""

    calls: list[CallRecord] = field(default_factory=list)
    opening: list[Turn] = field(default_factory=list)  # what the environment added to the prompt
    turns: list[Turn] = field(default_factory=list)  # after the prompt, as the last call saw and ended them
    answer: str | None = None  # the last reply without its reasoning
    reward: float = 0.0  # the environment's
    seconds: float = 0.0  # in tools and the environment
    tool_calls: int = 0
    failed_tool_calls: int = 0
    failure: StepResult | AgentResult | None = None
    agent_result: AgentResult | None = None
    attributes: dict[str, Any] | None = None  # that a class without `step` has at its end
    raised_at_limit: bool = False  # The agent raised after a limit refused or cut its last call.
    warnings: set[str] = field(default_factory=set)  # of what the agent asked for, and did not get in full

    @property
    def error(self) -> str | None:
        return self.failure.error if self.failure else None

    @property
    def is_one_reply(self) -> bool:
        return [call.finish_reason for call in self.calls] == ["stop"]

    @property
    def replies(self) -> list[str]:
        return [turn["content"] for turn in self.turns if turn["role"] == "assistant"]

    def add(self, result: StepResult) -> None:
        self.seconds += result.seconds
        self.reward += result.reward
        self.failed_tool_calls += result.failed_calls
        self.attributes = result.attributes
        if result.error and not self.failure:
            self.failure = result

    def set_agent_result(self, result: AgentResult, *, is_truncated: bool) -> None:
        self.agent_result, self.raised_at_limit = result, result.has_raised and is_truncated
        self.failure = result if result.error else None

    def own_reward(self) -> Reward:
        """Return the reward that its agent or environment gives."""
        agent = self.agent_result
        name = AGENT_REWARD if agent else ENVIRONMENT_REWARD
        if self.failure:
            return Reward(
                total=None,
                partial_total=self.reward,
                parts={name: None},
                # Few agents expect a limit. A model that runs into one is penalized, and nothing is broken.
                error=None if self.raised_at_limit and self.turns else self.failure.error,
                traceback=self.failure.traceback,
                # Before its first turn, the model has done nothing.
                is_at_fault=self.failure.is_at_fault and bool(self.turns),
            )
        if agent:
            parts = {name: agent.score} | {f"{name}/{key}": value for key, value in agent.parts.items()}
            return Reward(total=agent.score, parts=parts, abstains=agent.score is None)
        return Reward(total=self.reward, parts={name: self.reward})


@dataclass
class Branch:
    """A branch is one sequence of tokens. Its other fields have an entry for each token after the prompt."""

    prompt_ids: list[int]  # the context of its first trained call
    ids: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray
    loss_mask: np.ndarray  # true where the model sampled
    sampling_masks: list[np.ndarray] | None = None  # see `Completion`
    routes: np.ndarray | None = None  # see `Routes`
    prompt_routes: np.ndarray | None = None

    @classmethod
    def untrained(cls, prompt_ids: list[int], ids: Sequence[int]) -> Self:
        """The model sampled none of these tokens."""
        zeros = np.zeros(len(ids), np.int32)
        return cls(prompt_ids, np.array(ids, np.int64), zeros.astype(np.float32), zeros, zeros.astype(bool))

    @classmethod
    def of_sampled(cls, completion: Completion) -> Self:
        ids, logprobs = np.array(completion.ids, np.int64), np.array(completion.logprobs, np.float32)
        versions = np.array(completion.versions, np.int32)
        branch = cls([], ids, logprobs, versions, np.ones(len(ids), bool), completion.sampling_masks)
        if completion.routes is not None:
            branch.prompt_routes, branch.routes = split_routes(completion.routes, len(ids))
        return branch

    def as_completion(self, truncated: bool) -> Completion:
        ids, logprobs, versions = (each.tolist() for each in (self.ids, self.logprobs, self.versions))
        routes = None if self.routes is None else np.concatenate([self.prompt_routes, self.routes[:-1]])
        return Completion(ids, logprobs, versions, truncated, self.sampling_masks, routes)

    @classmethod
    def joined(cls, prompt_ids: list[int], parts: Sequence["Branch"]) -> Self:
        """Lay the parts' arrays end to end. Their own prompts are left out."""
        masks = routes = None
        if any(part.routes is not None for part in parts):
            routes = joined_routes([part.routes for part in parts], [len(part.ids) for part in parts])
        if any(part.sampling_masks for part in parts):
            masks = [mask for part in parts for mask in part.sampling_masks or [_NO_IDS] * len(part.ids)]
        return cls(
            prompt_ids,
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.logprobs for part in parts]),
            np.concatenate([part.versions for part in parts]),
            np.concatenate([part.loss_mask for part in parts]),
            masks,
            routes,
        )

    def sliced(self, start: int, end: int) -> "Branch":
        """The result keeps the prompt."""
        ids, logprobs, versions, loss_mask = (
            array[start:end] for array in (self.ids, self.logprobs, self.versions, self.loss_mask)
        )
        masks = self.sampling_masks and self.sampling_masks[start:end]
        routes = None if self.routes is None else self.routes[start:end]
        return Branch(self.prompt_ids, ids, logprobs, versions, loss_mask, masks, routes, self.prompt_routes)


@dataclass
class Trajectory:
    """A trajectory is one sample, with one reward. Each trained token is in one branch's loss mask."""

    branches: list[Branch]  # Only an agent makes more than one.
    truncated: bool = False  # by a limit on tokens, turns or time
    episode: Episode | None = None  # None for a plain prompt


def trajectories_of(prompt_ids: list[int], completions: Sequence[Completion]) -> list[Trajectory]:
    """Only a group's first completion comes with the prompt's routes."""
    branches = [Branch.of_sampled(each) for each in completions]
    for branch in branches:
        branch.prompt_ids, branch.prompt_routes = prompt_ids, branches[0].prompt_routes
    return [Trajectory([branch], each.truncated) for branch, each in zip(branches, completions, strict=True)]


def opened(row: Row, opening: list[Turn]) -> list[Turn]:
    """An environment's one user message ends the prompt's last turn. Any other messages follow that."""
    *earlier, last = as_turns(row.prompt)
    if [turn["role"] for turn in opening] == ["user"]:
        return [*earlier, last | {"content": f"{last['content']}\n\n{opening[0]['content']}"}]
    return [*earlier, last, *opening]


def as_opened(row: Row, episodes: Sequence[Episode]) -> Row:
    """Return the row with the prompt that the model saw, if all of the group's episodes began alike."""
    opening = episodes[0].opening
    if not opening or any(episode.opening != opening for episode in episodes):
        return row
    return row.model_copy(update={"prompt": opened(row, opening)})
