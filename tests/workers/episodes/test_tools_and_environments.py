import asyncio

import pytest

from paceline.protocol.episodes import EnvironmentSetup, ToolCall
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.workers.episodes.loading import EpisodeCode
from paceline.workers.episodes.pool import MAX_CALLS
from tests.workers.episodes.rig import call, episode, in_pool, setup_of, texts

CODE = '''
import asyncio, functools, pathlib, pydantic, socket, sqlite3, sys
from typing import Literal

def add(a: int, b: int = 1) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b

async def weather(city: str, unit: Literal["C", "F"]):
    """Undocumented arguments do no harm."""
    return {"city": city, "unit": unit}

def failing(how: str):
    return {"key": lambda: {}["x"], "exit": sys.exit, "stop": lambda: next(iter(()))}[how]()

async def parses(text: "Literal['x']") -> int:
    return pydantic.TypeAdapter(int).validate_python(text)

async def exits() -> str:
    raise SystemExit(3)

def search(query: str, limit: int, key: str):
    if query == "leak":
        raise OSError(f"401 for {key}")
    return query * limit

def untyped(a): ...
def odd(a: socket.socket): ...

class Counting:
    def __init__(self, prize: float = 0.5):
        self.prize = prize

    def reset(self, goal, seed):
        self.left, self.tables = goal, sqlite3.connect(":memory:")  # It is bound to its thread.
        return f"seed {seed}"

    async def step(self, reply):
        self.left -= self.tables.execute("select ?", [int(reply)]).fetchone()[0]
        return f"{self.left} left", self.prize, self.left <= 0

    def close(self):
        pathlib.Path(__file__).with_name(f"closed at {self.left}").touch()

Generous = functools.partial(Counting, prize=2)

class Talking:
    def reset(self):
        return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello."}]

    def step(self, role):
        return {"role": role, "content": [{"type": "text", "text": "Noted."}]}, 0, False

class Gym:
    def reset(self): ...
    def step(self, reply):
        return "seen", float(reply), False, *[False, {}] * (reply == "1")

class Needy(Gym):
    def __init__(self, size): ...

class Counter:
    """It is written for TRL's environment_factory."""

    def reset(self, **kwargs):
        self.count, self.target, self.connection = 0, kwargs["target"], socket.socket()
        return "Count."

    def step(self, size: int) -> str:
        """Raises the counter.

        Args:
            size: By how much.
        """
        self.count += size
        return str(self.count)

    @staticmethod
    async def hint() -> str:
        """Gives a hint."""
        return "Go on."

    def _private(self): ...

    @property
    def is_done(self):
        return self.count == self.target

    async def get_reward(self):
        return self.count / self.target
'''


def test_tools_describe_themselves_as_trl_would_and_hide_their_options(tmp_path):
    from transformers.utils import get_json_schema

    options = {"limit": "2", "key": "k"}
    code = EpisodeCode(
        setup_of(tmp_path, CODE, "add", "weather", "search", environment="Counter", options=options)
    )
    schemas = {name: tool.schema()["function"] for name, tool in code.tools.items()}
    assert list(schemas) == ["add", "weather", "search", "hint", "step"]
    add = schemas["add"]
    assert add["parameters"]["properties"]["a"] == {"type": "integer", "description": "One number."}
    assert (add["name"], add["description"], add["parameters"]["required"]) == ("add", "Adds.", ["a"])
    assert schemas["weather"]["parameters"]["properties"]["unit"]["enum"] == ["C", "F"]
    search = schemas["search"]["parameters"]
    assert (list(search["properties"]), search["required"]) == (["query"], ["query"])
    assert schemas["step"] == get_json_schema(code.environment.create().step)["function"]


def test_calls_get_typed_arguments_and_a_bad_one_becomes_an_observation_and_is_logged(tmp_path, capfd):
    good = [call("add", a="2"), call("weather", city="Zürich", unit="C"), call("search", query="a", limit=9)]
    bad = [
        (ToolCall(problem="it is not valid JSON"), "malformed: it is not valid JSON"),
        (call("ad"), "no tool 'ad'; did you mean 'add'?"),
        (call("add", a="two"), "bad arguments: a: Input should be a valid integer"),
        (call("add", a=1, c=1), "bad arguments: c: Unexpected"),
        (call("weather", city="Oslo"), "bad arguments: unit: Missing"),
        (call("failing", how="key"), "KeyError: 'x'"),
        (call("failing", how="exit"), "SystemExit"),
        (call("failing", how="stop"), "StopIteration"),
        (call("parses", text="y"), "bad arguments: text: Input should be 'x'"),
        (call("parses", text="x"), "ValidationError: 1 validation error for int"),
        (call("exits"), "RuntimeError: SystemExit(3)"),
        (call("search", query="leak"), "OSError: 401 for *************"),
    ]
    names = ("add", "weather", "failing", "parses", "exits", "search")
    options = {"limit": "2", "key": "mock-key-1234"}
    setup = setup_of(tmp_path, CODE, *names, options=options, secrets=["mock-key-1234"])
    turns = [each for each, _ in bad], good, [call("add", a=1)] * 100
    _, failed, sound, many, _ = in_pool(setup, lambda pool: episode(pool, *turns))
    assert (texts(sound), sound.failed_calls) == (["3", '{"city": "Zürich", "unit": "C"}', "aa"], 0)
    for text, (_, told) in zip(texts(failed), bad, strict=True):
        assert text.startswith("Error: ")
        assert told in text
    assert (failed.failed_calls, failed.is_over) == (len(bad), False)
    assert (texts(many)[:-1], many.failed_calls) == (["2"] * MAX_CALLS, 1)
    log = capfd.readouterr().err
    assert "tool 'failing' failed: \"Error: KeyError: 'x'\"\nTraceback" in log
    assert 'raise OSError(f"401 for {key}")' in log
    assert "validate_python(text)" in log
    assert "mock-key-1234" not in log


def test_an_environment_gets_its_options_and_row_and_is_closed_even_after_a_failure(tmp_path):
    async def scenario(pool):
        return await asyncio.gather(episode(pool, "1", "2", goal=3, unused=0), episode(pool, "x", goal=7))

    setup = setup_of(tmp_path, CODE, environment="Generous", options={"prize": "0.25"})
    (*played, _), (_, failed, _) = in_pool(setup, scenario)
    told = [(*texts(each), each.reward, each.is_over) for each in played]
    assert told == [("seed 5", 0, False), ("2 left", 0.25, False), ("0 left", 0.25, True)]
    assert failed.is_over
    assert "Generous.step raised ValueError" in failed.error
    assert "int(reply)" in failed.traceback
    assert sorted(path.name for path in tmp_path.glob("closed*")) == ["closed at 0", "closed at 7"]


def test_observations_may_be_messages_but_none_that_passes_for_the_models(tmp_path):
    setup = setup_of(tmp_path, CODE, environment="Talking")
    first, second, forged, _ = in_pool(setup, lambda pool: episode(pool, "system", "assistant"))
    assert [turn["role"] for turn in first.turns] == ["system", "user"]
    assert second.turns == [{"role": "system", "content": "Noted."}]
    assert "one of the roles system, user, tool" in forged.error


def test_a_wrong_result_of_step_ends_the_episode_with_the_cause(tmp_path):
    _, nan, gym, _ = in_pool(
        setup_of(tmp_path, CODE, environment="Gym"), lambda pool: episode(pool, "nan", "1")
    )
    assert (nan.error, nan.is_at_fault) == ("the environment gave the reward nan", False)
    assert "'step' must return (text, a reward" in gym.error


def test_a_class_for_trl_keeps_its_own_state_in_each_episode_and_gives_its_reward(tmp_path):
    async def scenario(pool):
        calls = [call("step", size=1), call("hint"), call("step", size="2")]
        return await asyncio.gather(*(episode(pool, calls, "Done.", target=target) for target in (3, 6)))

    whole, half = in_pool(setup_of(tmp_path, CODE, environment="Counter"), scenario)
    for first, used, last, _ in (whole, half):
        assert (texts(first), texts(used), last.is_over) == (["Count."], ["1", "Go on.", "3"], True)
    assert (whole[-1].reward, half[-1].reward) == (1, 0.5)
    assert half[-1].attributes == {"count": 3, "target": 6, "is_done": False}


def test_what_cannot_be_a_tool_or_an_environment_is_refused(tmp_path):
    for tools, others, message in (
        (["untyped"], {}, "needs a name and a type"),
        (["odd"], {}, "must be JSON's types"),
        (["Gym"], {}, "is no function"),
        (["add", "add"], {}, "the same name"),
        (["add"], {"options": {"c": "1"}}, "'c' is no parameter of a tool"),
        (["add"], {"options": {"b": "x"}}, "tool 'add', option 'b': input should be a valid integer"),
        ([], {"environment": "add"}, "must be a class"),
        ([], {"environment": "Needy"}, "needs 'size'; give it in rollout.options"),
    ):
        with pytest.raises(BadInput, match=message):
            EpisodeCode(setup_of(tmp_path, CODE, *tools, **others))
    environment = EpisodeCode(setup_of(tmp_path, CODE, environment="Counting")).environment
    with pytest.raises(BadInput, match=r"line 3: Counting.reset needs 'goal'"):
        environment.arguments(Row(prompt="Count."), 0, "line 3")
    with pytest.raises(BadInput, match="has no function 'Absent'"):
        in_pool(setup_of(tmp_path, CODE, environment="Absent"), None)


def test_the_example_calculator_is_exact_and_runs_no_code(pytestconfig):
    sums = ["123456789 * 987654321", " (0.1 + 0.2) / -3", "1 / 0", "9 ** 9 ** 9", "open('x')"]
    calls = [call("calculator", expression=text) for text in sums]
    tools = [f"{pytestconfig.rootpath}/examples/calculator/tools.py:calculator"]
    _, result, _ = in_pool(EnvironmentSetup(tools=tools, seconds=60), lambda pool: episode(pool, calls))
    assert (texts(result)[:2], result.failed_calls) == (["121932631112635269", "-0.1"], 3)
    assert all("only numbers" in text for text in texts(result)[3:])
