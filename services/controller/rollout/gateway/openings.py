"""A request that demands a tool call or JSON gets a reply whose first tokens are written for the model.

Constrained decoding would sample from another distribution than the trainer scores. An opening is only
context, so the rest of the reply is sampled and trained as any other.
"""

import json
from functools import lru_cache

from paceline.protocol.episodes import Turn
from paceline.services.data.chat.format import Ids
from paceline.services.data.chat.observations import ObservationEncoder
from paceline.services.data.chat.template import ANSWER, QUESTION, Options, call_id
from paceline.services.data.tokenized_examples import shared_length


def call_opening(encoder: ObservationEncoder, names: list[str], options: Options) -> Ids:
    """Return the tokens that every call of these tools begins with. They close any reasoning first."""
    replies = [
        _call_turn(name, arguments, as_text=not encoder.writes_calls)
        for name in (min(names), max(names))  # All other names begin with what these two share.
        for arguments in ({}, {"x": ""})
    ]
    return _shared_start(encoder, json.dumps([replies, options]))


def json_opening(encoder: ObservationEncoder, options: Options) -> Ids:
    """It is empty if the template would have the model reason first."""
    replies = [ANSWER | {"content": json.dumps({key: 0})} for key in ("a", "Z")]
    ids = _shared_start(encoder, json.dumps([replies, options]))
    return ids if encoder.chat.tokenizer.decode(ids).lstrip().startswith("{") else []


def _call_turn(name: str, arguments: dict[str, str], *, as_text: bool) -> Turn:
    function = {"name": name, "arguments": arguments}
    if as_text:  # SmolLM3's template asks for this syntax, but never writes it.
        return ANSWER | {"content": f"<tool_call>\n{json.dumps(function)}\n</tool_call>"}
    return ANSWER | {
        "content": "",
        "tool_calls": [{"id": call_id(0), "type": "function", "function": function}],
    }


@lru_cache(maxsize=256)
def _shared_start(encoder: ObservationEncoder, replies_and_options: str) -> Ids:
    """Tokens are compared, and not text, so that the opening does not end within one that the model needs."""
    replies, options = json.loads(replies_and_options)
    texts = []
    for reply in replies:
        asked, whole = encoder.chat.render_trained([QUESTION], [reply], "an episode", encoder.tools, options)
        texts.append(whole.removeprefix(asked).removeprefix(asked.rstrip(" ")))
    sequences = encoder.chat.encode(*texts)
    return sequences[0][: shared_length(sequences)]
