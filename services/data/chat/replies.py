"""Splitting a sampled reply into its reasoning, its answer and its tool calls."""

import re
from typing import NamedTuple

from paceline.protocol.episodes import ToolCall
from paceline.protocol.errors import BadInput
from paceline.protocol.reasoning import END_THINK, THINK, answer_start
from paceline.services.data.chat.reasoning import syntax_in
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
        self.reasoning = syntax_in(template.source + self._reasoned)
        special = any_of([token for token in special_tokens if token not in (THINK, END_THINK)])
        self._hidden = re.compile(f"{self.reasoning.headers}|{special.pattern}")
        self._calls = self._find_call_syntax()

    def parse(
        self, text: str, prompt_end: str = "", tools: Tools | None = None, *, is_begun: bool = False
    ) -> Reply:
        """`text` is decoded with its special tokens, and without its stop token.

        Calls are taken out of it only if there are `tools`. Reasoning that the template opened at
        `prompt_end` becomes part of the text. If the row opened it, the reply `is_begun`.
        """
        syntax, first_call = self.reasoning, self._calls.start if self._calls else len
        opened = syntax.opened_by(prompt_end)
        text = opened + text
        in_tags = is_begun or text.lstrip().startswith(THINK)  # Any model can be taught these.
        tags = (THINK, END_THINK) if in_tags else (syntax.opening, syntax.closing)
        start = answer_start(text, *tags, is_open=is_begun or bool(opened), first_call=first_call)
        reasoning, rest = self._visible(syntax.in_think_tags(text[:start])), text[start:]
        if start is None:
            return Reply(reasoning, None, [])
        calls: list[ToolCall] = []
        if self._calls and tools:
            rest, calls = self._calls.split(rest, tools)
            rest = self._visible(rest).rstrip() if calls else self._visible(rest)
        else:  # Calls that nothing runs stay as they were written, for rewards to read.
            rest = self._visible(rest[: first_call(rest)]) + rest[first_call(rest) :]
        return Reply(reasoning + rest, rest.lstrip("\n") if reasoning else rest, calls)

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
