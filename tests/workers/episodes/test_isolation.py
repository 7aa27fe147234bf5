import asyncio
import time

import pytest

from paceline.protocol.episodes import Action, EnvironmentSetup, EpisodeStart, ToolCall
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.workers.episodes import isolation

SOURCE = """
import ctypes, os, time

def misbehave(how):
    if how == "crash":
        ctypes.string_at(0)
    if how == "freeze":
        9 ** 9 ** 9 ** 9  # It holds the interpreter.

def echo(text: str) -> str:
    misbehave(text)
    time.sleep(0.2)
    return text

class Sum:
    def reset(self, prompt):
        self.total = 0
        return str(os.getpid()) if prompt == "unrepeatable" else None

    def step(self, reply):
        misbehave(reply)
        time.sleep(0.2)
        self.total += float(reply)
        return str(self.total), self.total, False
"""


@pytest.fixture
def in_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "_GRACE_SECONDS", 1)
    (file := tmp_path / "mine.py").write_text(SOURCE)

    def in_worker(scenario, tools=(), environment=None):
        async def run():
            named = {
                "tools": [f"{file}:{t}" for t in tools],
                "environment": environment and f"{file}:{environment}",
            }
            worker = isolation.IsolatedWorker(EnvironmentSetup(**named, seconds=1))
            try:
                await worker.start()
                return await scenario(worker)
            finally:
                await worker.close()

        return asyncio.run(run())

    return in_worker


def echoes(worker, *texts):
    calls = (ToolCall(name="echo", arguments={"text": text}) for text in texts)
    return asyncio.gather(*(worker.step(Action(episode="", text="", calls=[call])) for call in calls))


@pytest.mark.parametrize(
    ("how", "cause"), [("crash", "crashed with signal 11"), ("freeze", "no result within 1 s")]
)
def test_an_environment_that_takes_its_process_down_fails_its_own_episode_alone(in_worker, how, cause):
    async def scenario(worker):
        def step(name, text):
            return worker.step(Action(episode=name, text=text))

        names = "guilty", "busy", "idle", "unrepeatable"
        for name in names:
            await worker.begin(EpisodeStart(episode=name, row=Row(prompt=name), seed=0))
        await asyncio.gather(*(step(name, "1") for name in names))
        results = await asyncio.gather(step("busy", "2"), step("guilty", how))
        results += await asyncio.gather(*(step(name, "10") for name in names[1:]))
        results.append(await step("idle", "nan"))
        await asyncio.gather(*map(worker.end, names))
        return results

    busy, guilty, busy_later, idle, unrepeatable, nan = in_worker(scenario, environment="Sum")
    assert [(each.reward, each.error) for each in (busy, busy_later, idle)] == [
        (3, None),
        (13, None),
        (11, None),
    ]
    assert (cause in guilty.error, guilty.is_at_fault, guilty.is_over) == (True, True, True)
    assert ("answered differently" in unrepeatable.error, unrepeatable.is_at_fault) == (True, False)
    assert (nan.error, nan.is_at_fault) == ("the environment gave the reward nan", False)


def test_a_tool_that_crashes_gives_its_own_episode_an_error(in_worker):
    sound, crashed = in_worker(lambda worker: echoes(worker, "a", "crash"), tools=["echo"])
    assert (sound.turns[0]["content"], sound.failed_calls, crashed.failed_calls) == ("a", 0, 1)
    assert crashed.turns[0]["content"].startswith("Error: a tool of this turn crashed with signal 11")


def test_time_in_the_queue_is_neither_a_timeout_nor_an_episodes_own(in_worker, monkeypatch):
    monkeypatch.setattr(isolation, "_AT_ONCE", 1)

    async def scenario(worker):
        started = time.monotonic()
        return await echoes(worker, *"abcdefgh"), time.monotonic() - started

    results, seconds = in_worker(scenario, tools=["echo"])
    assert [step_result.turns[0]["content"] for step_result in results] == list("abcdefgh")
    assert 1.6 <= sum(step_result.seconds for step_result in results) <= seconds


def test_code_that_does_not_load_is_bad_input(in_worker):
    with pytest.raises(BadInput, match="has no function 'Absent'"):
        in_worker(None, environment="Absent")
