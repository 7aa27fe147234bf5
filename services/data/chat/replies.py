"""Splitting a sampled reply into its reasoning, its answer and its tool calls."""

import re
from typing import NamedTuple

from paceline.protocol.episodes import ToolCall
from paceline.protocol.errors import BadInput
from paceline.services.data.chat.template import (
    ANSWER,
    ASKED,
    CALL,
    PROBE_TOOLS,
    QUESTION,
    SAID,
    THOUGHT,
    ChatTemplate,
    Turn,
)
from paceline.services.data.chat.tool_calls import SYNTAXES, CallSyntax
from paceline.services.data.rows.turns import Tools

THINK, END_THINK = "<think>", "</think>"


class ReasoningSyntax(NamedTuple):
    opening: str
    closing: str
    headers: tuple[str, ...] = ()  # Messages within a turn begin with these, which are no part of the answer.
    label: str = ""  # It follows the opening.


_THINK_TAGS = ReasoningSyntax(THINK, END_THINK)
_REASONING_SYNTAXES = (
    ReasoningSyntax(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        ("<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
    ),
    ReasoningSyntax(  # Muse
        " to=self<|message|>",
        "<|eom|>",
        ("<|start|>assistant", " to=user<|message|>", " to=commentary<|message|>"),
    ),
    ReasoningSyntax("<|channel>", "<channel|>", ("<|turn>model\n",), label="thought"),  # Gemma 4
    ReasoningSyntax("<|content_thinking|>", "<|end_message|>"),  # Inkling
    ReasoningSyntax("[THINK]", "[/THINK]"),  # Mistral
    ReasoningSyntax("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    ReasoningSyntax("<seed:think>", "</seed:think>"),  # Seed-OSS
)


class Reply(NamedTuple):
    text: str  # All but the calls that are run. Reasoning stands in `<think>`, whatever the model's syntax.
    answer: str | None  # It is None if the reasoning never closed.
    calls: list[ToolCall]

    def as_turn(self) -> Turn:
        turn: Turn = {"role": "assistant", "content": self.text}
        if written := [call.as_message() for call in self.calls if not call.problem]:
            turn["tool_calls"] = written
        return turn


class ReplyParser:
    def __init__(self, template: ChatTemplate, special_tokens: list[str], stop_tokens: list[str]) -> None:
        self._template, self._stop_tokens = template, stop_tokens
        self._reasoned = template.probe([QUESTION, ANSWER | {"reasoning_content": THOUGHT}])
        written = template.source + self._reasoned
        self._reasoning = next((each for each in _REASONING_SYNTAXES if each.opening in written), _THINK_TAGS)
        hidden = {*self._reasoning.headers, *special_tokens} - {THINK, END_THINK}
        self._hidden = any_of(list(hidden))
        self._calls = self._find_call_syntax()

    def parse(
        self, text: str, prompt_end: str = "", tools: Tools | None = None, *, is_begun: bool = False
    ) -> Reply:
        """`text` is decoded with its special tokens, and without its stop token.

        Calls are taken out of it only if there are `tools`. Reasoning that the template opened at
        `prompt_end` becomes part of the text. If the row opened it, the reply `is_begun`.
        """
        opened = self._opened(prompt_end)
        text = self._in_think_tags(opened + text)
        reasoning, closer, rest = text.rpartition(END_THINK)
        if THINK in rest or (is_begun and not closer):
            return Reply(self._visible(text), None, [])
        calls: list[ToolCall] = []
        if self._calls and tools:
            rest, calls = self._calls.split(rest, tools)
            rest = self._visible(rest).rstrip() if calls else self._visible(rest)
        else:  # Calls that nothing runs stay as they were written, for rewards to read.
            start = self._calls.start(rest) if self._calls else len(rest)
            rest = self._visible(rest[:start]) + rest[start:]
        return Reply(self._visible(reasoning) + closer + rest, rest.lstrip("\n") if closer else rest, calls)

    def check_reasoning(self) -> None:
        """Refuses a template whose reasoning would be judged as part of the answer."""
        if THOUGHT in self._reasoned and THOUGHT in (self.parse(self._reply_of(self._reasoned)).answer or ""):
            raise BadInput(
                "the model's chat template writes reasoning in a form that Paceline cannot tell from the "
                f"answer: {self._reasoned.partition(ASKED)[2]!r:.200}; name another as chat_template"
            )

    def check_calls(self) -> None:
        if self._calls is None:
            written = self._template.probe([QUESTION, CALL], PROBE_TOOLS).partition(ASKED)[2]
            raise BadInput(
                "rollout.tools: this model writes calls in a form that Paceline cannot read: "
                f"{written!r:.200}"
            )

    def _opened(self, prompt_end: str) -> str:
        """Returns the opening of reasoning, with its white space, if the prompt ends in that."""
        _, opening, after = prompt_end.rpartition(self._reasoning.opening)
        return opening + after if opening and after.strip() in ("", self._reasoning.label) else ""

    def _in_think_tags(self, text: str) -> str:
        opening, closing, _, label = self._reasoning
        before, *opened = text.split(opening)
        closed = (each.removeprefix(label).replace(closing, END_THINK, 1) for each in opened)
        return THINK.join([before, *closed])

    def _visible(self, text: str) -> str:
        return self._hidden.sub("", text)

    def _reply_of(self, probe: str) -> str:
        """Returns what a model would write of a probe's last turn, perhaps after a header."""
        before, said, after = probe.partition(ASKED)[2].rpartition(SAID)
        return before + said + any_of(self._stop_tokens).split(after)[0]

    def _find_call_syntax(self) -> CallSyntax | None:
        probe = self._template.probe([QUESTION, CALL], PROBE_TOOLS)
        if SAID not in probe:  # SmolLM3's template asks for this syntax, but never writes it.
            return SYNTAXES["hermes"] if "<tool_call>" in probe and '"arguments"' in probe else None
        written, expected = self._reply_of(probe), [ToolCall(name="probe", arguments={"x": SAID})]
        for syntax in SYNTAXES.values():
            for body in (written, written[written.find("{") :]):
                if syntax.split(body, PROBE_TOOLS)[1] == expected:
                    return syntax
        return None


def any_of(texts: list[str]) -> re.Pattern[str]:
    """The longest wins, and an empty list matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
