"""Each template in TRL either refuses a row by name, or trains all of it and reads it back."""

import functools
import re
from itertools import groupby

import pytest

from paceline.protocol.episodes import ToolCall
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.services.controller.rollout.gateway.openings import call_opening
from paceline.services.data.chat.observations import ObservationEncoder
from paceline.services.data.rows.examples import Example
from paceline.services.data.tokenized_examples import ExampleEncoder
from tests.manual import ROOT
from tests.services.data.chat.templates import ALL, chat_of

TYPES = {"port": "string", "days": "integer", "exact": "boolean", "depths": "array"}
PROPERTIES = {name: {"type": kind, "description": "."} for name, kind in TYPES.items()}
PROPERTIES["depths"] |= {"items": {"type": "number"}}
PROPERTIES["limit"] = {"type": "integer", "nullable": True, "description": "."}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": PARAMETERS}}
]
CALL = ToolCall(
    name="tide", arguments={"port": "007", "days": 3, "exact": True, "depths": [1, 2.5], "limit": None}
)
ASK, AGAIN = ({"role": "user", "content": text} for text in ("Name a colour.", "Another."))
RESULT = {"role": "tool", "name": "tide", "tool_call_id": "abcdefghi", "content": "14:05"}


def said(content, **others):
    return {"role": "assistant", "content": content, **others}


ROWS = {
    "plain": [said("Teal.")],
    "multi-turn": [said("Teal."), AGAIN, said("Ochre.")],
    "reasoning field": [said("Teal.", reasoning_content="The sea has it.")],
    "inline reasoning": [said("<think>\nThe sea has it.\n</think>\n\nTeal.")],
    "tools": [said("", tool_calls=[CALL.as_message() | {"id": "abcdefghi"}]), RESULT, said("At 14:05.")],
}
REFUSAL = r"line 1.*chat template (drops the|refuses this prompt|leaves out|ends its prompt in)"


def trained_replies(chat, turns, tools):
    """Each as the ids before it, and its own up to where a sampler would stop."""
    for tokenized in ExampleEncoder(chat, 10**6).assistant_turns(
        Example([ASK], [turns], tools=tools), "line 1"
    ):
        ids, place = [*tokenized.prompt.tolist(), *tokenized.completions[0].tolist()], len(tokenized.prompt)
        mask = [True] * (len(ids) - place) if tokenized.trained is None else tokenized.trained.tolist()
        for is_trained, run in groupby(mask):
            end = place + len(list(run))
            if is_trained:
                stops = [i for i in range(place, end) if ids[i] in chat.stop_ids]
                assert stops, f"no stop token in {chat.tokenizer.decode(ids[place:end])!r}"
                yield ids[:place], ids[place : stops[0] + 1]
            place = end


def check_row(chat, kind):
    turns, tools = ROWS[kind], TOOLS if kind == "tools" else None
    sampled = list(trained_replies(chat, turns, tools))
    if tools:  # A job with these tools must be accepted too.
        chat.render_prompt([ASK], "line 1", tools, None)
        chat.parser.check_calls()
    places = [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]
    for place, (before, ids) in zip(places, sampled, strict=True):
        turn, asked = turns[place], chat.render_prompt([ASK, *turns[:place]], "line 1", tools, None)
        assert chat.tokenizer.decode(before) == asked, (
            "it is trained after another prompt than it is sampled from"
        )
        reply = chat.parse(ids, before, Row(prompt=[ASK]), tools)
        assert reply.answer.strip() == turn["content"].rpartition("</think>")[2].strip()
        assert reply.calls == ([CALL] if "tool_calls" in turn else [])
        if "reasoning" in kind:
            assert re.fullmatch(r"\s*<think>\s*The sea has it\.\s*</think>\s*Teal\.\s*", reply.text)


@functools.cache
def supported(template):
    kinds, plain = set(), chat_of(template)
    switches = {"enable_thinking": "true"} if plain.template.reads("enable_thinking") else {}
    for kind in ROWS:
        try:
            check_row(chat_of(template, options=switches) if "reasoning" in kind else plain, kind)
        except BadInput as error:
            assert re.search(rf"{REFUSAL}|does not show tools|cannot read", str(error))
        else:
            kinds.add(kind)
    return kinds


@pytest.mark.parametrize("template", ALL)
def test_a_row_is_refused_by_name_or_trained_whole_and_read_back(template):
    assert {"plain", "multi-turn"} <= supported(template)


@pytest.mark.parametrize("template", ["gptoss", "gemma4_v5", "olmo3_instruct", "qwen3_5_think", "glm4moe"])
def test_these_models_call_tools(template):
    assert "tools" in supported(template)


def test_the_manual_says_how_many_are_supported():
    page = (ROOT / "docs" / "chat.md").read_text(encoding="utf-8")
    counts = {kind: sum(kind in supported(template) for template in ALL) for kind in ROWS}
    assert f"the {len(ALL)} templates" in page
    assert [int(count) for count in re.findall(r"^\| [^|]+ \| (\d+) \|$", page, re.M)] == [*counts.values()]


@pytest.mark.full
def test_a_forced_call_opens_as_each_template_writes_one():
    opened = 0
    for template in ALL:
        chat, turn = chat_of(template), ROWS["tools"][0]
        try:
            encoder = ObservationEncoder(chat, TOOLS, has_environment=False)
        except BadInput:
            continue
        opening = call_opening(encoder, ["tide"], {})
        assert "tide" in chat.tokenizer.decode(opening), template
        if encoder.writes_calls:
            prompt, reply = next(trained_replies(chat, [turn], TOOLS))
            assert reply[: len(opening)] == opening, template
            assert chat.parse(reply, prompt, Row(prompt=[ASK]), TOOLS).calls == [CALL], template
        opened += 1
    assert opened > 20
