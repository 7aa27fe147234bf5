"""A session is one episode's use of the gateway. It finds which earlier call a request extends.

An agent sends its whole history with every call. Only what follows the extended call is validated and
tokenized. The earlier messages are mostly the objects that were read before, which compare at once.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from paceline.protocol.episodes import Turn
from paceline.services.controller.rollout.gateway.bodies import BodyReader
from paceline.services.controller.rollout.gateway.errors import Refusal, unknown_key
from paceline.services.controller.rollout.gateway.openings import call_opening, json_opening
from paceline.services.controller.rollout.gateway.recorder import (
    CallContext,
    CallOptions,
    Limits,
    Recorder,
    Sampled,
    SampleTurn,
)
from paceline.services.controller.rollout.gateway.requests import ChatRequest, GenerateRequest, read_messages
from paceline.services.controller.rollout.gateway.responses import reasoning_content, tool_call_id
from paceline.services.controller.rollout.gateway.retries import Attempt, mark_retried_as_lost
from paceline.services.controller.rollout.trajectory import Episode, Trajectory
from paceline.services.data.chat.format import ChatFormat
from paceline.services.data.chat.observations import MAX_TOKEN_CHARACTERS, ObservationEncoder

MAX_OPEN_REQUESTS = 64
MAX_UNSAMPLED_REQUESTS = 256  # One more ends the episode as a flood.
_LONG_TEXT = 2**15  # characters, which take long enough to tokenize that other episodes would notice


class SessionStart(NamedTuple):
    key: str
    runner: str  # that samples its turns
    limits: Limits
    seed: int
    template_options: dict[str, Any] | None  # the row's
    agent_ip: str


class _ChatInputs(NamedTuple):
    """This is what a chat request held, for later ones to be compared with."""

    turns: list[Turn]
    encoder: ObservationEncoder  # Other tools make another system prompt, as may other options.
    options: dict[str, Any]
    instruction: str  # for its `response_format`


class Session:
    def __init__(
        self,
        start: SessionStart,
        chat: ChatFormat,
        encoder_for: Callable[[str], ObservationEncoder],
        sample: SampleTurn,
        on_flood: Callable[[], None],
    ) -> None:
        """`encoder_for` takes a request's tools as JSON."""
        self._chat, self._encoder_for, self._options = chat, encoder_for, start.template_options or {}
        self._recorder, self.limits = Recorder(chat, start.limits, start.seed, sample), start.limits
        self._on_flood, self.is_open = on_flood, True
        self.open_requests = self._unsampled_requests = 0
        self.attempts: list[Attempt] = []  # at requests for replies, in the order in which they came
        self.readers: dict[type, BodyReader] = {
            ChatRequest: BodyReader("messages"),
            GenerateRequest: BodyReader("token_ids"),
        }
        self._episode = Episode()
        self._asked: dict[Sampled, _ChatInputs] = {}
        self._by_turns: dict[int, list[Sampled]] = defaultdict(list)  # by how many turns each was asked
        self._latest_messages: list[Any] = []  # as they were sent
        self._latest_turns: list[Turn] = []  # and as they were read
        self._sampling: set[asyncio.Task[list[Sampled]]] = set()

    async def chat(self, request: ChatRequest) -> list[Sampled]:
        self._episode.warnings |= request.warnings()
        tools = json.dumps([tool.model_dump() for tool in request.tools])
        self._recorder.check_room(len(tools) // MAX_TOKEN_CHARACTERS, is_lower_bound=True)
        encoder = self._encoder_for(tools)
        own = {
            key: value
            for key, value in request.chat_template_kwargs.items()
            if self._chat.template.reads(key)
        }
        asked = _ChatInputs(
            self._read(request.messages), encoder, self._options | own, request.response_format.instruction
        )
        options = CallOptions(
            tools=None if request.tool_choice == "none" else encoder.tools,
            max_calls=None if request.parallel_tool_calls else 1,
            choices=request.n,
            max_tokens=request.max_completion_tokens or request.max_tokens,
            stop=tuple(request.stop),
        )
        choices = await self._call(await self._context_of(asked, _opening(request, asked)), options)
        self._asked |= dict.fromkeys(choices, asked)
        self._by_turns[len(asked.turns)] += choices
        return choices

    async def generate(self, request: GenerateRequest, vocabulary: int) -> list[Sampled]:
        ids, params = request.token_ids, request.sampling_params
        self._recorder.check_room(len(ids))
        parent = self._extended_by_ids(ids)
        added = ids[parent.length :] if parent else ids
        if added and not 0 <= min(added) <= max(added) < vocabulary:
            raise Refusal(400, f"Token ids lie between 0 and {vocabulary - 1}.", "invalid_value", "token_ids")
        messages = [{"role": "user", "content": self._chat.tokenizer.decode(added)}]
        options = CallOptions(
            choices=params.n,
            max_tokens=params.max_tokens,
            stop=tuple(params.stop),
            stop_ids=frozenset(params.stop_token_ids),
        )
        return await self._call(CallContext(parent, messages, added), options)

    def count_unsampled(self) -> None:
        """`rollout.max_turns` bounds the requests that are sampled, and this all others."""
        self._unsampled_requests += 1
        if self._unsampled_requests > MAX_UNSAMPLED_REQUESTS and self.is_open:
            self.is_open = False
            self._on_flood()

    async def close(self) -> Trajectory:
        """It waits for turns under way, since a rollout engine must not be put to sleep with any."""
        self.is_open = False
        await asyncio.gather(*self._sampling, return_exceptions=True)
        mark_retried_as_lost(self.attempts)
        return self._recorder.trajectory(self._episode)

    async def _call(self, context: CallContext, options: CallOptions) -> list[Sampled]:
        if not self.is_open:  # The episode ended while the request was read.
            raise unknown_key()
        self._sampling.add(task := asyncio.create_task(self._record(context, options)))
        task.add_done_callback(self._sampling.discard)
        return await task

    async def _record(self, context: CallContext, options: CallOptions) -> list[Sampled]:
        choices = await self._recorder.call(context, options)
        for each in choices:
            each.is_received = self.is_open
        return choices

    def _read(self, messages: list[Any]) -> list[Turn]:
        is_longer = messages[: len(self._latest_messages)] == self._latest_messages
        turns = read_messages(messages, self._latest_turns if is_longer else [])
        self._latest_messages, self._latest_turns = messages, turns
        return turns

    async def _context_of(self, asked: _ChatInputs, opening: list[int]) -> CallContext:
        encoder = asked.encoder
        if parent := self._extended_by_messages(asked):
            added = asked.turns[len(self._asked[parent].turns) + 1 :]
            if asked.instruction != self._asked[parent].instruction:
                added = _with_instruction(added, asked.instruction)
            is_closed = self._recorder.is_closed(parent)
            encode = partial(encoder.observation_ids, added, asked.options, is_closed=is_closed)
        else:
            added = _with_instruction(asked.turns, asked.instruction)
            encode = partial(encoder.prompt_ids, self._chat.escaped(added), asked.options)
        characters = sum(len(turn["content"]) for turn in added)
        self._recorder.check_room(characters // MAX_TOKEN_CHARACTERS, is_lower_bound=True)
        is_long = characters > _LONG_TEXT or any(turn["role"] == "assistant" for turn in added)
        ids = await asyncio.to_thread(encode) if is_long else encode()
        return CallContext(parent, added, ids + opening, len(opening))

    def _extended_by_messages(self, asked: _ChatInputs) -> Sampled | None:
        """Find the longest call whose messages and reply begin these.

        Equal replies may differ in their reasoning. The one whose tool call is answered wins, or the latest.
        """
        turns = asked.turns
        if turns[-1]["role"] == "assistant":  # The model is to continue that turn.
            return None
        for end in reversed(range(len(turns))):
            if end in self._by_turns and (repeated := self._repeated_at(end, asked)):
                # A template may move a system message to the top, which no addition can do.
                if any(turn["role"] == "system" for turn in turns[end:]):
                    return None
                answered = {turn.get("tool_call_id") for turn in turns[end:]}
                return max(repeated, key=lambda each: (tool_call_id(each, 0) in answered, each.request))
        return None

    def _repeated_at(self, end: int, asked: _ChatInputs) -> list[Sampled]:
        """List the replies that the turn at `end` repeats, and that were asked the turns before it."""
        return [
            sampled
            for sampled in self._by_turns[end]
            if sampled.is_received
            and _repeats(asked.turns[end], sampled)
            and (earlier := self._asked[sampled]).turns == asked.turns[:end]
            and (earlier.encoder, earlier.options) == (asked.encoder, asked.options)
        ]

    def _extended_by_ids(self, ids: list[int]) -> Sampled | None:
        for sampled in sorted(self._recorder.sampled, key=lambda each: (each.length, each.request))[::-1]:
            start = sampled.context.length
            if (
                sampled.is_received
                and ids[start : sampled.length] == sampled.completion.ids
                and ids[:start] == sampled.context.all_ids()
            ):
                return sampled
        return None


def _opening(request: ChatRequest, asked: _ChatInputs) -> list[int]:
    is_begun = asked.turns[-1]["role"] == "assistant"
    if names := request.forced_tools():
        if is_begun:
            problem = "tool_choice cannot force a call in a reply that the last message has begun."
            raise Refusal(400, problem, "invalid_value", "tool_choice")
        return call_opening(asked.encoder, names, asked.options)
    may_call = request.tools and request.tool_choice != "none"  # The format is for its final answer.
    if request.response_format.is_object and not (is_begun or may_call):
        return json_opening(asked.encoder, asked.options)
    return []


def _with_instruction(turns: list[Turn], instruction: str) -> list[Turn]:
    """It ends the last turn that is not the model's, where no template moves or refuses it."""
    turns = list(turns)
    for place in reversed(range(len(turns))):
        if turns[place]["role"] != "assistant":
            turns[place] = turns[place] | {"content": turns[place]["content"] + instruction}
            break
    return turns


def _repeats(turn: Turn, sampled: Sampled) -> bool:
    """Most clients send a reply back without its reasoning, and some strip it or write its JSON anew."""
    reply = sampled.reply
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    return (
        turn["role"] == "assistant"
        and turn["content"].strip() == (reply.answer or "").strip()
        and turn.get("reasoning_content", "").strip() in ("", reasoning_content(reply))
        and calls == [call.as_message()["function"] for call in reply.calls]
    )
