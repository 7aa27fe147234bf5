"""The tokens that tools, environments and agents add to an episode.

Sampled ids are never rendered again: a template may rewrite earlier turns, and text does not always encode
to the ids that it came from. Only what follows a turn is rendered, after a stand-in for it.
"""

from itertools import takewhile

from paceline.protocol.errors import BadInput
from paceline.services.data.chat.format import ChatFormat, Ids
from paceline.services.data.chat.template import (
    ANSWER,
    CALL,
    QUESTION,
    SAID,
    SEEN,
    Options,
    Turn,
    call_id,
    call_turn,
)
from paceline.services.data.rows.turns import Tools

_WHERE = "an episode"
MAX_TOKEN_CHARACTERS = 100  # A longer text than this times a limit is not worth tokenizing.


class ObservationEncoder:
    def __init__(self, chat: ChatFormat, tools: Tools, *, has_environment: bool) -> None:
        """Refuses a model whose template cannot carry these episodes."""
        self.chat, self.tools = chat, tools or None
        if not chat.template.source:
            raise BadInput(
                "episodes need a chat template, and the model has none; name a Jinja file as chat_template"
            )
        self.writes_calls = SAID in chat.template.probe([QUESTION, CALL], self.tools)
        if tools:
            opening = chat.template.render([QUESTION], _WHERE, tools, None, add_generation_prompt=True)
            if any(tool["function"]["name"] not in opening for tool in tools):
                raise BadInput(
                    "the model's chat template does not show tools; describe them in the prompt, "
                    "or name another as chat_template"
                )
            chat.parser.check_calls()
            self.observation_ids([{"role": "tool", "name": "probe", "content": SEEN}])
        if has_environment:
            self.observation_ids([{"role": "user", "content": SEEN}])

    def prompt_ids(self, turns: list[Turn], options: Options | None) -> Ids:
        """Encodes a whole conversation. Text that may be hostile must be `escaped` first."""
        return self.chat.encode(self.chat.render_prompt(turns, _WHERE, self.tools, options))[0]

    def observation_ids(
        self, turns: list[Turn], options: Options | None = None, *, is_closed: bool = True
    ) -> Ids:
        """Encodes all from the end of the assistant's turn to where it speaks again.

        A turn that a stop string ended is not closed, and gets its stop token here.
        """
        said, shown = ANSWER, self.chat.escaped(turns)
        if results := list(takewhile(lambda turn: turn["role"] == "tool", shown)):
            # Some templates head a result with the name in its call, which is the model's own text.
            names = [
                self.chat.as_text(turn.get("name", "")[:128]).replace(SAID, "") or "tool" for turn in results
            ]
            said = call_turn(*names) if self.writes_calls else ANSWER
            shown[: len(results)] = [
                turn | {"name": name, "tool_call_id": call_id(place)}
                for place, (turn, name) in enumerate(zip(results, names, strict=True))
            ]
        (ids,) = self.chat.encode(self._render([QUESTION, said, *shown], options).partition(SAID)[2])
        ends = self.chat.earlier_turn_ends
        end = next((place for place, token in enumerate(ids) if token in ends), None)
        if end is None:
            raise BadInput("the model's chat template does not end the assistant's turn with a stop token")
        return ids[end + is_closed :]

    def shortened(self, text: str, most: int | None) -> str:
        if most is None or len(text.encode()) <= most:
            return text
        (ids,) = self.chat.encode(text[: MAX_TOKEN_CHARACTERS * most])
        is_whole = len(ids) <= most and len(text) <= MAX_TOKEN_CHARACTERS * most
        return text if is_whole else f"{self.chat.tokenizer.decode(ids[:most])} [cut]"

    def _render(self, turns: list[Turn], options: Options | None) -> str:
        return self.chat.template.render(turns, _WHERE, self.tools, options, add_generation_prompt=True)
