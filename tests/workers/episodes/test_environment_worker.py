import asyncio

import pytest

from paceline.protocol.episodes import Action, EnvironmentSetup, EpisodeStart, ToolCall
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.workers.episodes.environment import EnvironmentClass
from paceline.workers.episodes.environment_worker import MAX_CALLS, EnvironmentWorker
from paceline.workers.episodes.tools import load_tools
from paceline.workers.runtime.plugins import load_function

CODE = '''
import asyncio, socket, sqlite3, sys, threading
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

stopped = threading.Event()
def has_stopped():
    return stopped.wait(60)

def endless():
    try:
        while True:
            pass
    finally:
        stopped.set()

async def asleep():
    await asyncio.Event().wait()

barrier = threading.Barrier(8)
def meet():
    return barrier.wait(60)

def untyped(a): ...
def odd(a: socket.socket): ...

closed = []
def closings():
    return closed

class Counting:
    def reset(self, goal, seed):
        self.left = goal
        return f"seed {seed}"

    async def step(self, reply):
        self.left -= int(reply)
        return f"{self.left} left", 0.5, self.left <= 0

    def close(self):
        closed.append(self.left)

class Tables:
    def reset(self):
        self.tables = sqlite3.connect(":memory:")

    def step(self, reply):
        return str(self.tables.execute(reply).fetchone()), 0, False

class Gym:
    def reset(self): ...
    def step(self, reply):
        return "seen", 1.0, False, False, {}

class Needy(Gym):
    def __init__(self, size): ...
'''


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "world.py").write_text(CODE)
    return path


def world(file, *tools, environment=None, seconds=60):
    named = [f"{file}:{tool}" for tool in tools]
    return EnvironmentWorker(
        EnvironmentSetup(tools=named, environment=environment and f"{file}:{environment}", seconds=seconds)
    )


def results(world, *calls):
    step_result = asyncio.run(world.step(Action(episode="a", text="", calls=list(calls))))
    return [turn["content"] for turn in step_result.turns], step_result.failed_calls


def call(name, **arguments):
    return ToolCall(name=name, arguments=arguments)


def test_a_function_describes_itself(file):
    add, weather = (
        tool.schema["function"] for tool in load_tools([f"{file}:add", f"{file}:weather"]).values()
    )
    assert add["parameters"]["properties"]["a"] == {"type": "integer", "description": "One number."}
    assert (add["name"], add["description"], add["parameters"]["required"]) == ("add", "Adds.", ["a"])
    assert weather["parameters"]["properties"]["unit"]["enum"] == ["C", "F"]


def test_plain_and_async_tools_get_typed_arguments_and_answer_in_text(file):
    calls = call("add", a="2"), call("weather", city="Zürich", unit="C")
    assert results(world(file, "add", "weather"), *calls) == (["3", '{"city": "Zürich", "unit": "C"}'], 0)


@pytest.mark.parametrize(
    ("bad", "told"),
    [
        (ToolCall(problem="it is not valid JSON"), "malformed: it is not valid JSON"),
        (call("ad"), "no tool 'ad'; did you mean 'add'?"),
        (call("add", a="two"), "bad arguments: a: Input should be a valid integer"),
        (call("add", a=1, c=1), "bad arguments: c: Unexpected"),
        (call("weather", city="Oslo"), "bad arguments: unit: Missing"),
        (call("failing", how="key"), "KeyError: 'x'"),
        (call("failing", how="exit"), "SystemExit"),
        (call("failing", how="stop"), "StopIteration"),
    ],
)
def test_a_bad_call_becomes_an_observation(file, bad, told):
    (first, second), failed = results(world(file, "add", "weather", "failing"), bad, call("add", a=1))
    assert first.startswith("Error: ")
    assert told in first
    assert (second, failed) == ("2", 1)


def test_a_tool_that_runs_out_of_time_is_stopped(file):
    told = results(world(file, "endless", "asleep", seconds=1), call("endless"), call("asleep"))
    assert told == (["Error: no result within 1 s"] * 2, 2)
    assert load_function(f"{file}:has_stopped")()


UNRULY = """
import asyncio, os

async def exits() -> str:
    raise SystemExit(3)

async def stubborn() -> str:
    try:
        await asyncio.sleep(3600)
    except BaseException:
        await asyncio.sleep(3600)

def leaks() -> str:
    raise OSError(f"401 for {os.environ['SEARCH_KEY']}")
"""


def test_no_tool_ends_the_actor_outlasts_its_limit_or_tells_the_model_a_key(tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "mock-key-1234")
    (file := tmp_path / "unruly.py").write_text(UNRULY)
    names = "exits", "stubborn", "leaks"
    told, _ = results(world(file, *names, seconds=1), *map(call, names))
    assert told == [
        "Error: RuntimeError: SystemExit(3)",
        "Error: no result within 1 s",
        "Error: OSError: 401 for *************",
    ]


def test_the_calls_of_different_episodes_run_at_once(file):
    async def all_meet(world):
        actions = (Action(episode=str(number), text="", calls=[call("meet")]) for number in range(8))
        return await asyncio.gather(*map(world.step, actions))

    reactions = asyncio.run(all_meet(world(file, "meet")))
    assert sorted(step_result.turns[0]["content"] for step_result in reactions) == list("01234567")


def test_the_calls_of_one_turn_are_limited(file):
    texts, failed = results(world(file, "add"), *[call("add", a=1)] * 100)
    assert (texts[:-1], failed) == (["2"] * MAX_CALLS, 1)


def play(world, replies, **columns):
    async def run():
        start = EpisodeStart(episode="a", row=Row(prompt="Count.", columns=columns), seed=5)
        reactions = [await world.begin(start)]
        reactions += [await world.step(Action(episode="a", text=reply)) for reply in replies]
        await world.end("a")
        return reactions

    return asyncio.run(run())


def test_an_environment_is_reset_with_what_it_asks_for_and_closed(file):
    reactions = play(world(file, environment="Counting"), "12", goal=3, unused=0)
    told = [(each.turns[0]["content"], each.reward, each.is_over) for each in reactions]
    assert told == [("seed 5", 0, False), ("2 left", 0.5, False), ("0 left", 0.5, True)]
    assert load_function(f"{file}:closings")() == [0]


def test_an_environment_keeps_one_thread_while_others_come_and_go(file):
    async def episode(world, name):
        await world.begin(EpisodeStart(episode=name, row=Row(prompt="?"), seed=0))
        return (await world.step(Action(episode=name, text="select 7"))).turns

    async def many(world):
        return await asyncio.gather(*(episode(world, str(number)) for number in range(16)))

    assert (
        asyncio.run(many(world(file, environment="Tables"))) == [[{"role": "user", "content": "(7,)"}]] * 16
    )


def test_a_failing_environment_ends_its_episode_with_the_cause(file):
    _, failed = play(world(file, environment="Counting"), "x", goal=3)
    assert failed.is_over
    assert "Counting.step raised ValueError" in failed.error
    assert "self.left -= int(reply)" in failed.traceback
    assert "'step' must return (text, a reward" in play(world(file, environment="Gym"), "1")[1].error


def test_what_cannot_be_a_tool_or_an_environment_is_refused(file):
    for names, message in (
        (["untyped"], "needs a name and a type"),
        (["odd"], "must be JSON's types"),
        (["Gym"], "is no function"),
        (["add", "add"], "the same name"),
    ):
        with pytest.raises(BadInput, match=message):
            load_tools([f"{file}:{name}" for name in names])
    for name, message in (("add", "must be a class"), ("Needy", "takes no arguments")):
        with pytest.raises(BadInput, match=message):
            EnvironmentClass.load(f"{file}:{name}")
    with pytest.raises(BadInput, match=r"line 3: Counting.reset needs 'goal'"):
        EnvironmentClass.load(f"{file}:Counting").arguments(Row(prompt="Count."), 0, "line 3")


def test_the_example_calculator_is_exact_and_runs_no_code(pytestconfig):
    sums = ["123456789 * 987654321", " (0.1 + 0.2) / -3", "1 / 0", "9 ** 9 ** 9", "open('x')"]
    calls = (call("calculator", expression=text) for text in sums)
    texts, failed = results(
        world(pytestconfig.rootpath / "examples/calculator/tools.py", "calculator"), *calls
    )
    assert (texts[:2], failed) == (["121932631112635269", "-0.1"], 3)
    assert all("only numbers" in text for text in texts[3:])
