"""What the rest of Paceline asks of a model's chat format."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.protocol.reasoning import END_THINK, THINK
from paceline.services.data.chat.replies import Reply, ReplyParser, any_of
from paceline.services.data.chat.template import (
    ANSWER,
    ASKED,
    CALL,
    PROBE_TOOLS,
    QUESTION,
    RESULT,
    SAID,
    SEEN,
    ChatTemplate,
    Options,
    Turn,
)
from paceline.services.data.readers.records import Turns
from paceline.services.data.rows.turns import Tools, as_turns, reasoning_of, text_parts

Ids = list[int]
# In raw text, `<think>` opens reasoning at the end, or where a reply begins. Elsewhere it is an instruction.
_BEGUN_REASONING = re.compile(r"<think>\s*\Z|(?:^|:) *<think>(?:(?!</?think>).)*\Z", re.DOTALL | re.MULTILINE)
_PROMPT_END_TOKENS = 32  # They hold any opening of reasoning, also under a tokenizer of characters.


class ChatFormat:
    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Iterable[int] = (),
        options: Mapping[str, str] | None = None,
        *,
        processor: Any = None,
        stop_strings: Sequence[str] = (),
    ) -> None:
        """`stop_ids` are those of the model's files. The tokens that end the template's turns join them."""
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, options or {}, processor)
        added = tokenizer.added_tokens_decoder
        self.special_tokens = [token.content for token in added.values() if token.special]
        self._special = any_of(self.special_tokens)
        self._control_ids = {index for index, token in added.items() if token.content.strip()}
        self._stop_strings = any_of(list(stop_strings))
        known = {*stop_ids, tokenizer.eos_token_id} - {None}
        self._last_turn_end = self._controls_after(ANSWER)
        self._between_turns = self._controls_after(ANSWER, QUESTION | {"content": SEEN})
        self._turn_end, self._call_end = self._find_turn_ends(known)
        self.stop_ids: Ids = sorted(known.union(self._turn_end, self._call_end))

    @cached_property
    def parser(self) -> ReplyParser:
        stop_tokens = [self.tokenizer.decode([token]) for token in self.stop_ids]
        return ReplyParser(self.template, self.special_tokens, stop_tokens)

    @property
    def earlier_turn_ends(self) -> set[int]:
        """gpt-oss and OLMo 3 end a turn that others follow with a token that they do not stop at."""
        if any(token in self.stop_ids for token in self._between_turns):
            return set(self.stop_ids)
        return {*self.stop_ids, *self._between_turns[:1]}

    def encode(self, *texts: str) -> list[Ids]:
        """No special token is added, since a template writes its own."""
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    def as_text(self, content: str) -> str:
        """A tool's output must not end its turn, or open another, by spelling a special token."""
        return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", content)

    def escaped(self, turns: list[Turn]) -> list[Turn]:
        return [turn | {"content": self.as_text(turn["content"])} for turn in turns]

    def render_prompt(self, turns: Turns, where: str, tools: Tools | None, options: Options | None) -> str:
        """The model begins its turn after this text, or continues the last turn if that is its own."""
        if tools and self.template.source and not self.template.reads("tools"):
            raise BadInput(
                f"{where}: the model's chat template does not show tools; name one that does as "
                "chat_template, or remove the column with data.columns: {tools: null}"
            )
        is_begun = turns[-1]["role"] == "assistant"
        flags = {"add_generation_prompt": not is_begun, "continue_final_message": is_begun}
        return self.template.render(turns, where, tools, options, **flags)

    def render_replies(
        self, prompt: Turns, replies: list[Turns], where: str, tools: Tools | None, options: Options | None
    ) -> list[str]:
        """Returns the prompt as the model meets it, then that with each reply as the template writes it."""

        def render(turns: Turns, *, opens: bool = False) -> str:
            return self.template.render(turns, where, tools, options, add_generation_prompt=opens)

        asked, wholes = render(prompt, opens=True), [render(prompt + reply) for reply in replies]
        if all(whole.startswith(asked) for whole in wholes):
            return [asked, *wholes]
        # Mistral's template puts the system prompt into the last turn, and drops it once a reply follows.
        marked = [*prompt[:-1], prompt[-1] | {"content": ASKED}]
        _, is_shown, opening = render(marked, opens=True).rpartition(ASKED)
        endings = [render(marked + reply).rpartition(ASKED) for reply in replies]
        if not (is_shown and asked.endswith(opening) and all(mark for _, mark, _ in endings)):
            return [asked, *wholes]
        return [asked, *(asked.removesuffix(opening) + ending for *_, ending in endings)]

    def render_trained(
        self,
        prompt: Turns,
        reply: Turns,
        where: str,
        tools: Tools | None,
        options: Options | None,
        *,
        generates: bool = True,
    ) -> tuple[str, str]:
        """Returns the prompt, and that with the reply. It refuses a reply if the template drops a part.

        A model that `generates` is taught the reply as it would be sampled, to its stop token. A reward
        model gets just what the template writes, as it will from transformers.
        """

        def render(turns: Turns) -> tuple[str, str, str]:
            asked, whole = self.render_replies(prompt, [turns], where, tools, options)
            return asked, whole, whole[_common_length(asked, whole) :]

        asked, whole, written = render(reply)
        lost = _lost_text(reply, written)
        if lost and generates and (text := self._with_inline_reasoning(reply[-1], asked)):
            # DeepSeek-R1's template strips reasoning even from the last turn, so it gets a marker instead.
            before, marker, after = render([*reply[:-1], reply[-1] | {"content": SAID}])[1].rpartition(SAID)
            if marker and not before.rstrip().endswith(END_THINK):
                whole = before + text + after
                written = whole[_common_length(asked, whole) :]
                lost = _lost_text(reply, written)
        if not lost and any("tool_calls" in turn for turn in reply):
            marked, markers = _with_marked_calls(reply)
            if not all(map(render(marked)[2].__contains__, markers)):
                lost = "tool calls"
        if lost:
            raise BadInput(
                f"{where}: the model's chat template drops the {lost} of a turn that is to be trained; "
                "name a template that keeps it as chat_template, or set its variables in data.chat_options"
            )
        if not generates:
            return asked, whole
        sampled = (
            whole if whole.startswith(asked.rstrip(" ")) else self.parser.reasoning.continued(asked, whole)
        )
        if sampled is None:
            raise BadInput(
                f"{where}: the model's chat template ends its prompt in {asked[-40:]!r}, which this turn "
                "cannot follow; if the turn reasons, set data.chat_options: {enable_thinking: true}"
            )
        return asked, sampled + self._missing_stop(reply[-1], sampled)

    def parse(
        self,
        ids: Ids,
        prompt_ids: Sequence[int],
        row: Row,
        tools: Tools | None = None,
        cut_at: Sequence[str] = (),
    ) -> Reply:
        """Parses the reply that follows `prompt_ids`. Calls are read if there are `tools` to run them.

        The text keeps a stop string of the job's, and ends before any in `cut_at`.
        """
        text = self.tokenizer.decode(self.without_stop(ids))
        if stop := self._stop_strings.search(text):
            text = text[: stop.end()]
        if cut_at:
            text = any_of(list(cut_at)).split(text, maxsplit=1)[0]
        if row.is_raw_text:
            return self.parser.parse(text, is_begun=bool(_BEGUN_REASONING.search(str(row.prompt))))
        last = as_turns(row.prompt)[-1]
        if last["role"] == "assistant":
            return self.parser.parse(
                text, "", tools, is_begun=THINK in last["content"].rpartition(END_THINK)[2]
            )
        return self.parser.parse(text, self.tokenizer.decode(list(prompt_ids[-_PROMPT_END_TOKENS:])), tools)

    def without_stop(self, ids: Ids) -> Ids:
        return ids[:-1] if ids and ids[-1] in self.stop_ids else ids

    def generation_config(self, saved: bytes | None) -> dict[str, Any]:
        """Adds every stop token to the model's `generation_config.json`."""
        config = {"bos_token_id": self.tokenizer.bos_token_id, "pad_token_id": self.tokenizer.pad_token_id}
        if saved:
            config = json.loads(saved)
        own = config.get("eos_token_id")
        listed = own if isinstance(own, list) else [own]
        # The first keeps its place, as transformers pads with it.
        stop_ids = [token for token in dict.fromkeys([*listed, *self.stop_ids]) if token is not None]
        # With this key, transformers would take the values from config.json instead.
        config.pop("_from_model_config", None)
        return config if stop_ids == listed else config | {"eos_token_id": stop_ids}

    def _find_turn_ends(self, known: set[int]) -> tuple[Ids, Ids]:
        """Finds the token that ends a plain turn, and the one that ends calls. Each list may be empty."""
        final, call = self._last_turn_end, self._controls_after(CALL, tools=PROBE_TOOLS)
        if not final:  # GLM's turns end only where the next one's header begins.
            answered = self._controls_after(CALL, RESULT, tools=PROBE_TOOLS)
            return self._between_turns[:1], answered[len(call) :][:1] if self._between_turns else []
        # Phi-3 adds EOS after the last turn's own end, and gpt-oss ends that turn with another token.
        closing = final[: _common_length(final, self._between_turns)] or final[:1]
        # Llama 3's first template goes on to open another turn, so its last such token ends none.
        ending = self.template.probe([QUESTION, ANSWER]).partition(SAID)[2]
        has_header = ending == self.template.probe([QUESTION], opens=True).partition(ASKED)[2]
        end = next((token for token in closing if token in known), closing[0 if has_header else -1])
        return [end], [end] if end in call else call[-1:]

    def _controls_after(self, *turns: Turn, tools: Tools | None = None) -> Ids:
        """Returns the added tokens between a probe's reply and the text of any turn after it."""
        probe = self.template.probe([QUESTION, *turns], tools, opens=len(turns) > 1)
        (ids,) = self.encode(probe.partition(SAID)[2].partition(SEEN)[0])
        return [token for token in ids if token in self._control_ids]

    def _with_inline_reasoning(self, turn: Turn, asked: str) -> str | None:
        """Writes the turn's text as a model does whose template has no key for reasoning."""
        content, reasoning = turn["content"], reasoning_of(turn)
        if not re.search("</?think>", self.template.source) or not isinstance(content, str):
            return None
        if reasoning:
            return f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n{content}"
        _, opening, space = asked.rpartition(THINK)
        is_opened = opening and not space.strip() and THINK not in content
        return opening + space + content if is_opened else content

    def check_turn_end(self) -> None:
        """A marker that is no token could stop nothing, and would end up in every reply as text."""
        ending = self.template.probe([QUESTION, ANSWER]).partition(SAID)[2]
        if not self._last_turn_end and (marker := re.search(r"<[^<>\s]+>", ending)):
            raise BadInput(
                f"the chat template ends a turn with {marker[0]!r:.60}, which is no token of this model; "
                "name a chat_template that ends it with one, such as {{ eos_token }}"
            )

    def _missing_stop(self, turn: Turn, text: str) -> str:
        """Returns the stop token that a sample would end in, unless the template writes one."""
        if self._last_turn_end or turn["role"] != "assistant":
            return ""
        ends = [*self._call_end, *self._turn_end] if "tool_calls" in turn else self._turn_end
        stop = self.tokenizer.decode(ends[:1]) or self.tokenizer.eos_token or ""
        return "" if text.rstrip().endswith(stop) else stop


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))


def _lost_text(reply: Turns, written: str) -> str | None:
    """Names the part of the assistant's turns that `written` lacks. Templates may respace `<think>`."""
    for turn in reply:
        if turn["role"] != "assistant":
            continue
        reasoning = reasoning_of(turn).strip()
        if reasoning and written.count(reasoning) <= "".join(text_parts(turn)).count(reasoning):
            return "reasoning"
        if str(turn.get("function_calls", "")).strip() not in written:  # OLMo 3's rows hold them as text.
            return "tool calls"
        for text in text_parts(turn):
            *thoughts, answer = re.split("</?think>", text)
            if any(thought.strip() not in written for thought in thoughts):
                return "reasoning"
            if answer.strip() not in written:
                return "content"
    return None


def _with_marked_calls(reply: Turns) -> tuple[Turns, list[str]]:
    """Templates escape arguments in many ways, so markers show whether each call is written."""
    markers: list[str] = []

    def marked(call: dict[str, Any]) -> dict[str, Any]:
        markers.append(f"{SAID}_{len(markers)}_")
        return call | {"function": call["function"] | {"arguments": {"x": markers[-1]}}}

    turns = [
        turn | {"tool_calls": list(map(marked, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in reply
    ]
    return turns, markers
