import asyncio
import os

import psutil
import pytest

from paceline.protocol.episodes import Action, EpisodeStart
from paceline.protocol.messages import Row
from paceline.workers.episodes import pool as pool_module
from tests.workers.episodes.rig import call, episode, in_pool, setup_of, texts
from tests.workers.rewards.rig import STUCK, alive, noted_pids, wait_until

SOURCE = f"""{STUCK}
import asyncio, ctypes, re, time

def misbehave(how: str) -> str:
    if how == "crash":
        ctypes.string_at(0)
    if how == "freeze":
        9 ** 9 ** 9 ** 9
    if how == "backtrack":
        re.fullmatch("(a+)+", "a" * 99 + "b")
    if how == "grow":
        held = b"x" * 2**29
        time.sleep(3600)
    if how == "stuck":
        get_stuck()
    while how == "stubborn":
        try:
            time.sleep(3600)
        except BaseException:
            pass
    return str(os.getpid())

async def asleep() -> str:
    await asyncio.Event().wait()

class Sum:
    def reset(self):
        self.total = 0

    def step(self, reply):
        self.reply = reply
        misbehave(reply)
        self.total += float(reply)
        return str(self.total), self.total, False

    def close(self):
        (HERE / f"closed after {{self.reply}}").touch()
"""


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(pool_module, "_GRACE_SECONDS", 2)


def test_an_environment_that_hangs_or_crashes_fails_its_own_episode_alone(tmp_path):
    causes = {
        "backtrack": "Sum.step gave no result within 1 s",
        "stubborn": "the environment gave no result within 1 s",
        "freeze": "gave no result within 1 s",
        "crash": "the environment crashed with signal 11",
    }

    async def scenario(pool):
        await pool.begin(EpisodeStart(episode="sound", row=Row(prompt="?"), seed=0))
        await pool.step(Action(episode="sound", text="1"))
        guilty = await asyncio.gather(*(episode(pool, "1", how) for how in causes))
        return guilty, await pool.step(Action(episode="sound", text="2"))

    guilty, sound = in_pool(setup_of(tmp_path, SOURCE, environment="Sum", seconds=1), scenario)
    assert (sound.reward, sound.error) == (3, None)
    for (_, _, failed, _), cause in zip(guilty, causes.values(), strict=True):
        assert cause in failed.error
        assert (failed.is_at_fault, failed.is_over) == (True, True)
        assert "in misbehave" in failed.traceback
    assert (tmp_path / "closed after backtrack").exists()


def test_a_tool_that_is_out_of_time_leaves_no_child_and_its_episode_keeps_its_state(tmp_path):
    async def scenario(pool):
        await pool.begin(EpisodeStart(episode="a", row=Row(prompt="?"), seed=0))
        await pool.step(Action(episode="a", text="1"))
        calls = [call("misbehave", how="stuck"), call("asleep")]
        late = await pool.step(Action(episode="a", text="", calls=calls))
        survivors = alive(noted_pids(tmp_path))
        later = await pool.step(Action(episode="a", text="2"))
        await pool.end("a")
        return late, survivors, later, alive(noted_pids(tmp_path))

    setup = setup_of(tmp_path, SOURCE, "misbehave", "asleep", environment="Sum", seconds=1)
    late, survivors, later, at_the_end = in_pool(setup, scenario)
    assert texts(late) == ["Error: no result within 1 s"] * 2
    # Of the tool's three processes, only the episode's own lives on.
    assert (len(noted_pids(tmp_path)), len(survivors), at_the_end, later.reward) == (3, 1, [], 3)


def test_a_tool_that_loses_its_process_gives_an_error_and_the_next_call_gets_another(tmp_path):
    calls = [call("misbehave", how=how) for how in ("", "crash", "grow", "")]

    async def scenario(pool):
        (_, first, _), (_, reused, _) = await episode(pool, calls), await episode(pool, calls[:1])
        psutil.Process(pid := int(texts(reused)[0])).parent().kill()  # the fork server
        await asyncio.to_thread(wait_until, lambda: not alive([pid]))
        await asyncio.sleep(0.1)
        return first, reused, (await episode(pool, calls[:1]))[1]

    first, reused, last = in_pool(setup_of(tmp_path, SOURCE, "misbehave", memory_gib=0.25), scenario)
    before, crashed, grown, after = texts(first)
    assert crashed.startswith("Error: the tool 'misbehave' crashed with signal 11")
    assert grown.endswith("used more than 0.25 GiB of memory (rollout.episode_memory_gib)")
    assert (first.is_over, texts(reused), last.failed_calls) == (False, [after], 0)
    assert len({before, after, *texts(last)}) == 3


def test_64_calls_that_need_the_cpu_run_at_once_and_none_is_blamed_for_sharing_it(tmp_path):
    source = """
        import os, pathlib, time
        HERE = pathlib.Path(__file__).parent

        def meet() -> str:
            (HERE / f"{os.getpid()}.pid").touch()

        def work() -> str:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            end = time.process_time() + 0.05
            while time.process_time() < end:
                pass
            return "done"
    """

    async def scenario(pool):
        def step(name, tool):
            return pool.step(Action(episode=name, text="", calls=[call(tool)]))

        for name in (names := list(map(str, range(64)))):
            await pool.begin(EpisodeStart(episode=name, row=Row(prompt="?"), seed=0))
        await asyncio.gather(*(step(name, "meet") for name in names))
        return await asyncio.gather(*(step(name, "work") for name in names))

    results = in_pool(setup_of(tmp_path, source, "meet", "work", seconds=0.5), scenario)
    assert list(map(texts, results)) == [["done"]] * 64
    assert max(result.seconds for result in results) > 0.5
    assert (len(noted_pids(tmp_path)), alive(noted_pids(tmp_path))) == (64, [])


def test_an_episode_that_is_ended_within_a_call_is_closed_and_leaves_nothing(tmp_path):
    async def scenario(pool):
        await pool.begin(EpisodeStart(episode="a", row=Row(prompt="?"), seed=0))
        step = asyncio.create_task(pool.step(Action(episode="a", text="stuck")))
        await asyncio.to_thread(wait_until, lambda: len(noted_pids(tmp_path)) == 3)
        step.cancel()
        await asyncio.gather(pool.end("a"), pool.end("unknown"))
        return alive(noted_pids(tmp_path))

    assert in_pool(setup_of(tmp_path, SOURCE, environment="Sum", seconds=3600), scenario) == []
    assert (tmp_path / "closed after stuck").exists()


@pytest.mark.parametrize(("state", "is_shared"), [("[0] * 1000", True), ("open(__file__, 'rb', 0)", False)])
def test_forks_share_what_was_loaded_but_neither_an_open_file_nor_random_numbers(tmp_path, state, is_shared):
    source = f"""
        import os, random, numpy as np
        STATE, LOADER, own, numpys = {state}, os.getpid(), random.Random(), np.random.default_rng()

        def draw() -> str:
            return f"{{LOADER}} {{random.random()}} {{own.random()}} {{numpys.random()}} {{np.random.rand()}}"
    """

    async def scenario(pool):
        return await asyncio.gather(*(episode(pool, [call("draw")]) for _ in range(2)))

    first, second = (
        texts(each[1])[0].split() for each in in_pool(setup_of(tmp_path, source, "draw"), scenario)
    )
    assert (first[0] == second[0], first[0] == str(os.getpid())) == (is_shared, False)
    assert len({*first[1:], *second[1:]}) == 8
