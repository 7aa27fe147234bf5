"""A reader that skips the repeated history must be indistinguishable from parsing each body whole."""

import json
import random
from collections import Counter
from zlib import crc32

import pytest
from pydantic_core import from_json

from paceline.services.controller.rollout.gateway import bodies
from paceline.services.controller.rollout.gateway.bodies import BodyReader

ITEMS = [
    *(b'{"role":"user","content":"%s"}' % text for text in (b"a", rb"]}\",", rb"\\", "é😀".encode())),
    *(b'{"messages":[1]}', b'{"a":1,"a":2}', b"[]", b"[1,2]", b'""', b"null", b"1", b"12", b"1.0", b"true"),
]
# The parser's limit on nesting lies among these depths.
RISKY_ITEMS = [b"[" * depth + b"1" + b"]" * depth for depth in range(197, 202)]
RISKY_ITEMS += [b'"\xff"', b'"\xc3"', rb'"\ud83d"', b"NaN", b"1e999", b"01", b""]
KEYS = [b"model", b"tools", b"n", b"messages", rb"m\u0065ssages"]


def episode(rng):
    """Yield bodies whose history mostly grows. Any other part may change, and any byte may be damaged."""

    def item():
        return rng.choice(RISKY_ITEMS if rng.random() < 0.02 else ITEMS)

    def others():
        return [[rng.choices(KEYS, [5, 5, 5, 1, 1])[0], item()] for _ in range(rng.randrange(3))]

    comma, space = rng.choice([(b",", b""), (b", ", b""), (b" ,\n ", b"\n")])
    before, history, after = others(), [], others()
    for _ in range(12):
        match rng.randrange(14):
            case 0:
                before = others()
            case 1 | 2:
                after = others()
            case 3:
                del history[rng.randint(0, len(history)) :]
            case 4 if history:
                history[-1] += b"3"
        history += [item() for _ in range(rng.randrange(3))]
        members = [*before, [b"messages", b"[" + space + comma.join(history) + space + b"]"], *after]
        body = b"{" + comma.join(b'"%s":%s' % tuple(member) for member in members) + b"}"
        if rng.random() < 0.1:
            place, byte = rng.randint(0, len(body)), bytes([rng.choice(b'[]{},:"\\ 1\xff')])
            body = body[:place] + rng.choice([b"", byte]) + rng.choice([b"", body[place:], body[place + 1 :]])
        yield b"[" + body + b"]" if rng.random() < 0.02 else body


def outcome(read, body):
    """A `repr` tells 1 from 1.0 and true, and shows the order of keys."""
    try:
        return "read", repr(read(body))
    except ValueError as error:
        return "refused", str(error)


def test_any_series_of_bodies_is_read_or_refused_as_each_would_be_alone():
    kinds = Counter()
    for seed in range(3000):
        reader = BodyReader("messages")
        for body in episode(random.Random(seed)):
            whole = outcome(lambda body: (from_json(body, allow_inf_nan=False), crc32(body)), body)
            assert outcome(reader.read, body) == whole, (seed, body)
            kinds[whole[0]] += 1
    assert min(kinds["read"], kinds["refused"]) > 5000, kinds


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("item", [{"role": "user", "content": "Go on."}, 1234])
@pytest.mark.parametrize("keys", [("history", "tools"), ("tools", "history")])
def test_the_bytes_that_are_parsed_do_not_grow_with_the_history(monkeypatch, keys, item, indent):
    reader, sizes = BodyReader("history"), []

    def parse(text, **options):
        sizes[-1] += len(text)
        return from_json(text, **options)

    monkeypatch.setattr(bodies, "from_json", parse)
    for turns in range(1, 50):
        body = {key: ["look"] for key in keys} | {"history": [item] * turns}
        sizes.append(0)
        assert reader.read(json.dumps(body, indent=indent).encode())[0] == body
    assert len(set(sizes[2:])) == 1
