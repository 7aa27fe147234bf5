"""Rendering turns with a model's Jinja template, in the form in which that template reads them.

Templates declare nothing, so what one does is found by rendering probes: short turns that hold markers.
"""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from paceline.protocol.errors import BadInput
from paceline.protocol.text_files import open_text
from paceline.services.data.readers.records import Turns
from paceline.services.data.rows.turns import REASONING_KEYS, Tools, reasoning_of, text_parts

Turn = dict[str, Any]
Options = Mapping[str, Any]

ASKED, SAID, THOUGHT, SEEN = (f"paceline_{name}" for name in ("asked", "said", "thought", "seen"))
QUESTION: Turn = {"role": "user", "content": ASKED}
ANSWER: Turn = {"role": "assistant", "content": SAID}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Text."}}}
PROBE_TOOLS: Tools = [
    {"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": _PARAMETERS}}
]

MAX_CHARACTERS = 2**18
_RESERVED = (
    *("messages", "conversation", "tools", "chat_template", "tokenize", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
)
# A template that prints today's date would make other prompts each day, and no run could resume.
_CLOCK, _FIXED_DATE = "strftime_now", "2026-01-01"
_LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


def call_turn(*names: str) -> Turn:
    """Makes an assistant's turn that calls these tools. Only the last call's argument is the marker."""
    calls = [
        {
            "id": call_id(place),
            "type": "function",
            "function": {"name": name, "arguments": {"x": SAID if place == len(names) - 1 else ""}},
        }
        for place, name in enumerate(names)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def call_id(place: int) -> str:
    """Mistral's templates demand nine letters or digits."""
    return f"call{place:05}"


CALL = call_turn("probe")
RESULT: Turn = {"role": "tool", "name": "probe", "tool_call_id": call_id(0), "content": SEEN}


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: Mapping[str, str], processor: Any = None) -> None:
        """A `processor` brings its own template, which reads each turn as a list of parts."""
        self._tokenizer, self._own = tokenizer, processor and processor.chat_template
        self.source = str(self._own or tokenizer.chat_template or "")
        self._options = {key: _typed(text) for key, text in options.items()}
        self._check_options(options, "data.chat_options")
        if _CLOCK in self.source:
            self._options[_CLOCK] = _date(options.get(_CLOCK, _FIXED_DATE)).strftime

        # Each of these probes is rendered with what the earlier ones have found.
        self._in_parts, self._arguments_as_text, self._reasoning_key = False, False, ""
        self._in_parts = processor is not None or ASKED not in self.probe(
            [QUESTION, ANSWER, QUESTION], opens=True
        )
        self._arguments_as_text = not self.probe([QUESTION, CALL], PROBE_TOOLS)
        self._reasoning_key = next(filter(self._shows_reasoning, REASONING_KEYS), "")
        self._shown_roles: set[str] = {"assistant"}

    def reads(self, variable: str) -> bool:
        return re.search(rf"\b{re.escape(variable)}\b", self.source) is not None

    def render(
        self, turns: Turns, where: str, tools: Tools | None, options: Options | None, **flags: bool
    ) -> str:
        """Refuses turns that the template would leave out. A row's `options` win over the job's."""
        if not self.source:
            raise BadInput(
                f"{where}: this prompt needs a chat template, and the model has none; "
                "name a Jinja file as chat_template"
            )
        # Datasets set `enable_thinking` for whichever model has such a switch.
        own = {k: v for k, v in (options or {}).items() if k != "enable_thinking" or self.reads(k)}
        cure = "; data.columns: {chat_template_kwargs: null} removes that column"
        self._check_options(own, f"{where}, chat_template_kwargs", cure)
        try:
            text = self._apply(self._adapted(turns), tools, own | flags)
        except Exception as error:  # A template is a program, and may raise anything.
            has_system = turns[0]["role"] == "system"
            cure = "; data.columns: {system: null} removes a system column" if has_system else ""
            raise BadInput(f"{where}: the model's chat template refuses this prompt: {error}{cure}") from None
        instructions = [turn for turn in turns if turn["role"] in ("system", "developer")]
        if flags.get("add_generation_prompt") and instructions not in ([], turns[:1]):
            _check_instructions(instructions, text, where)
        for role in {turn["role"] for turn in turns} - self._shown_roles:
            self._check_role(role, where)
        return text

    def check_tool_use(self, where: str) -> None:
        text = self.probe([QUESTION, CALL, RESULT], opens=True)
        if SAID not in text or SEEN not in text:
            raise BadInput(f"{where}: its chat template does not show tool calls and their results")

    def probe(self, turns: Turns, tools: Tools | None = None, *, opens: bool = False) -> str:
        """The text is empty if the template refuses these turns."""
        try:
            return self._apply(self._adapted(turns), tools, {"add_generation_prompt": opens})
        except Exception:
            return ""

    def _apply(self, turns: Turns, tools: Tools | None, options: Options) -> str:
        if self._in_parts:
            turns = list(map(_in_parts, turns))
        return self._tokenizer.apply_chat_template(
            turns, tools=tools, chat_template=self._own, tokenize=False, **self._options | dict(options)
        )

    def _adapted(self, turns: Turns) -> Turns:
        return [self._adapted_reply(turn) if turn["role"] == "assistant" else turn for turn in turns]

    def _adapted_reply(self, turn: Turn) -> Turn:
        """Rows hold reasoning under one of three keys or in `<think>`. It moves to the template's key."""
        reasoning, content = reasoning_of(turn), turn["content"]
        if self._reasoning_key:
            inline = isinstance(content, str) and not reasoning and _LEADING_REASONING.match(content)
            if inline:
                reasoning, content = inline[1].strip("\n"), inline[2].lstrip("\n")
            if reasoning or inline:
                others = {key: value for key, value in turn.items() if key not in REASONING_KEYS}
                turn = others | {"content": content, self._reasoning_key: reasoning}
        if self._arguments_as_text and "tool_calls" in turn:
            turn = turn | {"tool_calls": list(map(_with_arguments_as_text, turn["tool_calls"]))}
        return turn

    def _shows_reasoning(self, key: str) -> bool:
        """Gemma 4's shows it only before a call."""
        return THOUGHT in self.probe([QUESTION, ANSWER | {key: THOUGHT}]) + self.probe(
            [QUESTION, CALL | {key: THOUGHT}], PROBE_TOOLS
        )

    def _check_role(self, role: str, where: str) -> None:
        turn = {"role": role, "content": SEEN}
        if role == "tool":
            text = self.probe([QUESTION, CALL, RESULT], PROBE_TOOLS, opens=True)
        elif role in ("system", "developer"):
            text = self.probe([turn, QUESTION], opens=True)
        else:
            text = self.probe([QUESTION, ANSWER, turn], opens=True)
        if text and SEEN not in text:
            raise BadInput(
                f"{where}: the model's chat template leaves out turns of the role '{role:.40}'; "
                "name one that shows them as chat_template"
            )
        self._shown_roles.add(role)

    def _check_options(self, options: Options, subject: str, cure: str = "") -> None:
        for key in options:
            if key in _RESERVED:
                raise BadInput(f"{subject}: Paceline sets '{key}' itself")
            if not self.reads(key):
                raise BadInput(f"{subject}: the model's chat template does not read '{key:.80}'{cure}")


def read_template(path: Path) -> str:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        with open_text(path) as file:
            source = file.read(MAX_CHARACTERS + 1)
        if len(source) > MAX_CHARACTERS or "messages" not in source:
            raise BadInput(
                f"chat_template: {path} must be Jinja that reads 'messages', "
                f"in at most {MAX_CHARACTERS:,} characters"
            )
        _compile_jinja_template(source)
    except OSError as error:
        raise BadInput(f"chat_template: cannot read {path}: {error.strerror}") from None
    except (TemplateError, UnicodeError, RecursionError) as error:
        raise BadInput(f"chat_template: {path} is no Jinja template: {error}") from None
    return source


def _check_instructions(turns: Turns, text: str, where: str) -> None:
    """Many templates show one system turn, and only at the start."""
    if lost := next((turn for turn in turns if any(p.strip() not in text for p in text_parts(turn))), None):
        raise BadInput(
            f"{where}: the model's chat template leaves out a '{lost['role']}' turn of this row; "
            "give one such turn, at the start, or name another chat_template"
        )


def _in_parts(turn: Turn) -> Turn:
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    """DeepSeek's templates join them to other text."""
    if isinstance(arguments := call["function"]["arguments"], str):
        return call
    return call | {"function": call["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}}


def _date(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise BadInput(f"data.chat_options.{_CLOCK} takes a date such as {_FIXED_DATE}") from None


def _typed(text: str) -> Any:
    """A job file's scalars are read as text."""
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)
