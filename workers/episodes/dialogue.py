"""Between a model's tokens and an episode's turns.

Sampled ids are never rendered again: a template may rewrite earlier turns, and text does not always encode
to the ids that it came from. Only what follows a turn is rendered, after a stand-in for it.
"""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from protocol.episodes import ToolCall, Turn
from protocol.errors import BadInput
from workers.episodes.tool_calls import OPEN, READERS, Reader, Schemas, tagged_json

_ASKED, _SAID, _SEEN = "paceline_asked", "paceline_said", "paceline_seen"
_QUESTION = {"role": "user", "content": _ASKED}
_PROBE = ToolCall(name="f", arguments={"x": _SAID})


class Dialogue:
    def __init__(
        self, tokenizer: Any, stop_ids: Sequence[int], tools: Schemas, *, has_environment: bool
    ) -> None:
        """Refuses a model whose template cannot carry these episodes."""
        self._tokenizer, self._stop_ids, self._tools = tokenizer, set(stop_ids), tools
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        self._reader = self._find_reader() if tools else None
        for role in ["tool"] * bool(tools) + ["user"] * has_environment:
            ids = self.observation_ids([{"role": role, "content": _SEEN, "name": "f"}])
            if _SEEN not in tokenizer.decode(ids):
                raise BadInput(
                    f"the model's chat template does not show a '{role}' turn after the assistant's"
                )

    def prompt_ids(self, turns: list[Turn], addition: str) -> list[int]:
        """With an environment's first observation at the end of the last turn."""
        last = turns[-1] | {"content": f"{turns[-1]['content']}\n\n{self._as_text(addition)}"}
        return self._encode(self._render([*turns[:-1], last], opens=True))

    def read(self, ids: list[int], *, is_whole: bool) -> tuple[Turn, list[ToolCall]]:
        """A sampled turn. Its reasoning calls nothing, and neither does a turn that was cut off."""
        text = self._tokenizer.decode(ids[:-1] if is_whole else ids)
        reasoning, closer, reply = text.rpartition("</think>")
        calls: list[ToolCall] = []
        if self._reader and is_whole and "<think>" not in reply:
            reply, calls = self._reader(reply, self._tools)
        content = self._special.sub("", reasoning + closer + reply)
        turn: Turn = {"role": "assistant", "content": content.rstrip() if calls else content}
        if written := [call.as_message() for call in calls if not call.problem]:
            turn["tool_calls"] = written
        return turn, calls

    def observation_ids(self, turns: list[Turn]) -> list[int]:
        """All from the assistant's stop token to where it speaks again."""
        said: Turn = {"role": "assistant", "content": _SAID}
        shown = [turn | {"content": self._as_text(turn["content"])} for turn in turns]
        if turns[0]["role"] == "tool":
            said["tool_calls"] = [_PROBE.as_message()]
        text = self._render([_QUESTION, said, *shown], opens=True)
        ids = self._encode(text[max(0, text.find(_SAID)) :])
        stop = next((place for place, token in enumerate(ids) if token in self._stop_ids), None)
        if stop is None:
            raise BadInput("the model's chat template does not end the assistant's turn with a stop token")
        return ids[stop + 1 :]

    def shortened(self, text: str, most: int | None) -> str:
        if most is None or len(text.encode()) <= most:
            return text
        ids = self._encode(text[: 100 * most])
        is_whole = len(ids) <= most and len(text) <= 100 * most
        return text if is_whole else f"{self._tokenizer.decode(ids[:most])} [cut]"

    def _as_text(self, content: str) -> str:
        """A tool's output must not end its turn, or open another, by spelling a special token."""
        return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", content)

    def _find_reader(self) -> Reader:
        opening = self._render([_QUESTION], opens=True)
        if any(tool["function"]["name"] not in opening for tool in self._tools):
            raise BadInput(
                "rollout.tools: the model's chat template does not show tools; use rollout.environment"
            )
        text = self._render(
            [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_PROBE.as_message()]}]
        )
        before, said, after = text.partition(_ASKED)[2].partition(_SAID)
        for stop in self._stop_ids:
            after = after.partition(self._tokenizer.decode([stop]))[0]
        written = before + said + after  # after a header, which the tagged forms look past
        for reader in READERS:
            for body in (written, written[written.find("{") :]):
                if reader(body, self._tools)[1] == [_PROBE]:
                    return reader
        if _SAID not in text and OPEN in opening and '"arguments"' in opening:
            return tagged_json  # SmolLM3's template asks for this form, but never writes it.
        raise BadInput(
            f"rollout.tools: this model writes calls in a form that Paceline cannot read: {written!r:.200}"
        )

    def _render(self, turns: list[Turn], *, opens: bool = False) -> str:
        if not self._tokenizer.chat_template:
            raise BadInput("tools and environments need a chat template, and the model has none")
        try:
            return self._tokenizer.apply_chat_template(
                turns, tools=self._tools or None, tokenize=False, add_generation_prompt=opens
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise BadInput(f"the model's chat template refuses an episode's turns: {error}") from None

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
