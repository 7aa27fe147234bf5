"""Every call of an episode goes through its recorder, whether tools, an environment or an agent made it.

Calls form a tree. One that extends another is sampled after that one's very ids, so nothing that the model
wrote is tokenized again. The tree's paths become the branches of the trajectory.
"""

from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from paceline.protocol.batch import Completion, split_routes
from paceline.protocol.episodes import Turn
from paceline.protocol.messages import GroupRequest, Row
from paceline.services.controller.rollout.trajectory import (
    Branch,
    CallRecord,
    Episode,
    FinishReason,
    Trajectory,
)
from paceline.services.data.chat.format import ChatFormat
from paceline.services.data.chat.replies import Reply
from paceline.services.data.rows.turns import Tools

SampleTurn = Callable[[GroupRequest], Awaitable[list[Completion]]]


class Limits(NamedTuple):
    context: int  # tokens of a call with its reply
    turns: int
    turn_tokens: int | None


class ContextFull(Exception):
    pass


class OutOfTurns(Exception):
    pass


class CallContext(NamedTuple):
    """A call's prompt is its parent's with that one's reply, and then these messages as these ids."""

    parent: "Sampled | None"
    messages: list[Turn]
    added_ids: list[int]
    opening: int = 0  # The last so many of them begin the reply, and are not trained.

    @property
    def length(self) -> int:
        return (self.parent.length if self.parent else 0) + len(self.added_ids)

    def all_ids(self) -> list[int]:
        parts, parent = [self.added_ids], self.parent
        while parent:
            parts += [parent.completion.ids, parent.context.added_ids]
            parent = parent.context.parent
        ids: list[int] = []
        for part in reversed(parts):  # This copies each part at once, where `chain` would go id by id.
            ids += part
        return ids


class CallOptions(NamedTuple):
    tools: Tools | None = None  # Without them, no call is read from a reply.
    max_calls: int | None = None  # of tools, that are read from a reply
    choices: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    reports_malformed_calls: bool = False  # If not, a reply that holds one is left as text.


@dataclass(eq=False)
class Sampled:
    context: CallContext
    completion: Completion
    reply: Reply
    length: int  # with its context
    request: int  # It counts up as requests come, and the choices of one share it.
    choice: int
    is_received: bool = True

    @property
    def finish_reason(self) -> FinishReason:
        if self.completion.truncated:
            return "length"
        return "tool_calls" if self.reply.calls else "stop"


class Recorder:
    def __init__(self, chat: ChatFormat, limits: Limits, seed: int, sample: SampleTurn) -> None:
        self._chat, self.limits, self._seed, self._sample = chat, limits, seed, sample
        self.sampled: list[Sampled] = []  # in the order of their ends
        self.turns_left = limits.turns
        # Both tell of the latest call, since an agent may compact a full context and go on.
        self._was_refused = self._was_cut = False
        self._latest_context: CallContext | None = None
        self._latest_ids = array("i")  # all of that context's

    def check_room(self, tokens: int, *, is_lower_bound: bool = False) -> None:
        if tokens >= self.limits.context:
            self._was_refused = True
            count = f"at least {tokens}" if is_lower_bound else tokens
            raise ContextFull(
                f"This model's maximum context length is {self.limits.context} tokens. However, your "
                f"messages resulted in {count} tokens. Shorten them, or raise rollout.max_new_tokens."
            )

    def is_closed(self, sampled: Sampled) -> bool:
        """A turn that a stop string or a limit ended lacks its stop token."""
        return sampled.completion.ids[-1] in self._chat.stop_ids

    async def call(self, context: CallContext, options: CallOptions) -> list[Sampled]:
        """Sample and record the replies. This raises `OutOfTurns` or `ContextFull` at a limit."""
        limits = self.limits
        if options.choices > self.turns_left:
            self._was_refused = True
            raise OutOfTurns(f"This episode may get {limits.turns} replies (rollout.max_turns).")
        self.check_room(context.length)
        request = limits.turns - self.turns_left
        self.turns_left -= options.choices
        self._was_refused = False

        allowed = min(limits.context - context.length, limits.turn_tokens or limits.context)
        turn = GroupRequest(
            key=0,
            prompt_ids=self._ids_of(context),
            seeds=[_turn_seed(self._seed, request + choice) for choice in range(options.choices)],
            max_new_tokens=min(allowed, options.max_tokens or allowed),
            stop=options.stop,
            routes_from=context.parent.length - 1 if context.parent else 0,
        )
        choices = []
        for choice, whole in enumerate(await self._sample(turn)):
            completion = _until_stop(whole, options.stop_ids)
            reply = self._parse(completion, turn.prompt_ids, context, options)
            length = context.length + len(completion.ids)
            choices.append(Sampled(context, completion, reply, length, request, choice))
        self.sampled += choices
        # A reply that the caller itself kept short is whole.
        self._was_cut = any(each.completion.truncated for each in choices) and (
            options.max_tokens is None or options.max_tokens > allowed
        )
        return choices

    def trajectory(self, episode: Episode) -> Trajectory:
        """Fill the episode's record from the calls. There is no branch if no reply is to be trained."""
        dropped, numbers = self._dropped(), {each: number for number, each in enumerate(self.sampled)}
        prompts: list[list[int]] = []
        parts: list[list[Branch]] = []
        tips: dict[Sampled | None, int] = {}  # the branch that each ends so far
        for each in self.sampled:
            context, branch = each.context, None
            if each not in dropped:
                if (branch := tips.pop(context.parent, None)) is None:
                    branch = len(parts)
                    prompts.append(context.all_ids())
                    parts.append([])
                else:
                    parts[branch].append(Branch.untrained([], context.added_ids))
                parts[branch].append(Branch.of_sampled(each.completion))
                tips[each] = branch
            call = CallRecord(
                parent=numbers[context.parent] if context.parent else None,
                messages=context.messages,
                reply=each.reply.as_turn(),
                prompt_tokens=context.length,
                sampled_tokens=len(each.completion.ids),
                finish_reason=each.finish_reason,
                branch=branch,
            )
            episode.calls.append(call)
        if last := next((each for each in reversed(self.sampled) if each not in dropped), None):
            episode.turns, episode.answer = _conversation(last), last.reply.answer
        branches = list(map(Branch.joined, prompts, parts))
        for tip, number in tips.items():
            if tip and tip.completion.routes is not None:
                own = branches[number]
                own.prompt_routes, own.routes = split_routes(_routes_up_to(tip), len(own.ids))
        return Trajectory(branches, self._was_refused or self._was_cut, episode)

    def _ids_of(self, context: CallContext) -> Sequence[int]:
        """Most calls extend the latest one, which saves the walk up the tree."""
        if (parent := context.parent) and parent.context is self._latest_context:
            ids = self._latest_ids + array("i", parent.completion.ids + context.added_ids)
        else:
            ids = array("i", context.all_ids())
        self._latest_context, self._latest_ids = context, ids
        return ids

    def _parse(
        self, completion: Completion, prompt: Sequence[int], context: CallContext, options: CallOptions
    ) -> Reply:
        row, start = Row(prompt=context.messages[-1:]), len(prompt) - context.opening
        ids = [*prompt[start:], *completion.ids]
        if context.opening:
            prompt = prompt[:start]
        tools = None if completion.truncated else options.tools  # A truncated turn calls nothing.
        reply = self._chat.parse(ids, prompt, row, tools, options.stop)
        if any(call.problem for call in reply.calls) and not options.reports_malformed_calls:
            return self._chat.parse(ids, prompt, row, None, options.stop)
        return reply._replace(calls=reply.calls[: options.max_calls])

    def _dropped(self) -> set[Sampled]:
        """A reply is dropped if its caller never got it. One that a call extends has arrived after all."""
        extended = {each.context.parent for each in self.sampled}
        return {each for each in self.sampled if not each.is_received} - extended


def _conversation(last: Sampled) -> list[Turn]:
    """Return all that follows the prompt of the first call on the path to `last`."""
    parts = [[last.reply.as_turn()]]
    while parent := last.context.parent:
        parts += [last.context.messages, [parent.reply.as_turn()]]
        last = parent
    return list(chain.from_iterable(reversed(parts)))


def _routes_up_to(last: Sampled) -> np.ndarray:
    """Each call's routes begin at its parent's last token, which only then entered the model."""
    parts: list = [last.completion.routes]
    while parent := last.context.parent:
        parts.append(parent.completion.routes)
        last = parent
    return np.concatenate(parts[::-1])


def _until_stop(completion: Completion, stop_ids: frozenset[int]) -> Completion:
    """The engine knows only the job's stop tokens, and a caller may have more."""
    end = next((count for count, token in enumerate(completion.ids, 1) if token in stop_ids), None)
    if end is None:
        return completion
    return Branch.of_sampled(completion).sliced(0, end).as_completion(truncated=False)


def _turn_seed(seed: int, turn: int) -> int:
    state = np.random.SeedSequence(seed, spawn_key=(turn,)).generate_state(1, np.uint64)
    return int(state[0] >> np.uint64(1))
