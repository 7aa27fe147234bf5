"""The tokens that tools and environments add to an episode.

Sampled ids are never rendered again: a template may rewrite earlier turns, and text does not always encode
to the ids that it came from. Only what follows a turn is rendered, after a stand-in for it.
"""

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.services.data.chat.format import ChatFormat, Ids
from paceline.services.data.chat.replies import any_of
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
from paceline.services.data.rows.turns import Tools, as_turns, template_options

_WHERE = "an episode"


class ObservationEncoder:
    def __init__(self, chat: ChatFormat, tools: Tools, *, has_environment: bool) -> None:
        """Refuses a model whose template cannot carry these episodes."""
        self._chat, self.tools = chat, tools or None
        self._special = any_of(chat.special_tokens)
        if not chat.template.source:
            raise BadInput(
                "tools and environments need a chat template, and the model has none; "
                "name a Jinja file as chat_template"
            )
        self._writes_calls = SAID in chat.template.probe([QUESTION, CALL], self.tools)
        if tools:
            opening = chat.template.render([QUESTION], _WHERE, tools, None, add_generation_prompt=True)
            if any(tool["function"]["name"] not in opening for tool in tools):
                raise BadInput(
                    "rollout.tools: the model's chat template does not show tools; use rollout.environment, "
                    "or name another as chat_template"
                )
            chat.parser.check_calls()
            self.observation_ids([{"role": "tool", "name": "probe", "content": SEEN}])
        if has_environment:
            self.observation_ids([{"role": "user", "content": SEEN}])

    def prompt_ids(self, row: Row, addition: str) -> Ids:
        """Encodes the row's prompt, with an environment's first observation at the end of its last turn."""
        *earlier, last = as_turns(row.prompt)
        last = last | {"content": f"{last['content']}\n\n{self._as_text(addition)}"}
        return self._chat.encode(self._render([*earlier, last], template_options(row.columns)))[0]

    def observation_ids(
        self, turns: list[Turn], options: Options | None = None, *, is_closed: bool = True
    ) -> Ids:
        """Encodes all from the end of the assistant's turn to where it speaks again.

        A turn that a stop string ended is not closed, and gets its stop token here.
        """
        said, shown = ANSWER, [turn | {"content": self._as_text(turn["content"])} for turn in turns]
        if turns[0]["role"] == "tool":
            # Some templates head a result with the name in its call, which is the model's own text.
            names = [self._as_text(turn.get("name", "")[:128]).replace(SAID, "") or "tool" for turn in turns]
            said = call_turn(*names) if self._writes_calls else ANSWER
            shown = [
                turn | {"name": name, "tool_call_id": call_id(place)}
                for place, (turn, name) in enumerate(zip(shown, names, strict=True))
            ]
        (ids,) = self._chat.encode(self._render([QUESTION, said, *shown], options).partition(SAID)[2])
        ends = self._chat.earlier_turn_ends
        end = next((place for place, token in enumerate(ids) if token in ends), None)
        if end is None:
            raise BadInput("the model's chat template does not end the assistant's turn with a stop token")
        return ids[end + is_closed :]

    def shortened(self, text: str, most: int | None) -> str:
        if most is None or len(text.encode()) <= most:
            return text
        (ids,) = self._chat.encode(text[: 100 * most])
        is_whole = len(ids) <= most and len(text) <= 100 * most
        return text if is_whole else f"{self._chat.tokenizer.decode(ids[:most])} [cut]"

    def _as_text(self, content: str) -> str:
        """A tool's output must not end its turn, or open another, by spelling a special token."""
        return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", content)

    def _render(self, turns: list[Turn], options: Options | None) -> str:
        return self._chat.template.render(turns, _WHERE, self.tools, options, add_generation_prompt=True)
