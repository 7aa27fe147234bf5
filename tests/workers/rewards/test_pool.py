import asyncio
import subprocess
import sys

import psutil
import pytest

from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.errors import BadInput
from paceline.workers.rewards.pool import RewardPool
from tests.workers.rewards.rig import (
    STUCK,
    alive,
    in_pool,
    noted_pids,
    own,
    request,
    setup,
    totals,
    wait_until,
)

FORMS = {
    "plain": "def g(completion): return one(completion)",
    "async": "async def g(completion): return one(completion)",
    "group": "def g(completions): return [one(text) for text in completions]",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_stuck_sample_alone_is_lost_with_all_that_it_started(tmp_path, form):
    spec = own(tmp_path, f"{STUCK}\none = f\n{FORMS[form]}", "g")

    async def score():
        async with RewardPool(setup(spec, seconds=1, processes=2)) as pool:
            rewards = await pool.score(request("a", "stuck", "abc", "ab"))
            return rewards, alive(noted_pids(tmp_path)), await pool.score(request("a", "ab"))

    rewards, survivors, later = asyncio.run(score())
    assert totals(rewards) == [1, None, 3, 2]
    assert rewards[1].error == "reward 'g' timed out after 1 s (scoring.seconds)"
    assert "in get_stuck" in rewards[1].traceback
    assert len(noted_pids(tmp_path)) >= 3
    assert (survivors, totals(later)) == ([], [1, 2])


FAULTS = """
import ctypes, os, subprocess, sys, time

def one(text):
    if text == "raises":
        raise KeyError("no grader")
    if text == "exits":
        os._exit(3)
    if text == "crashes":
        ctypes.string_at(0)
    if text == "grows":
        held = b"x" * 2**29
        time.sleep(3600)
    if text == "its child grows":
        subprocess.run([sys.executable, "-c", "import time; held = b'x' * 2**29; time.sleep(3600)"])
    return len(text)
"""


@pytest.mark.parametrize("form", FORMS)
def test_each_kind_of_failure_is_named_and_spares_the_other_samples(tmp_path, form):
    causes = {
        "raises": "raised KeyError: 'no grader' (mine.py, line 6)",
        "exits": "ended its process with exit status 3",
        "crashes": "crashed with signal 11",
        "grows": "used more than 0.25 GiB of memory",
        "its child grows": "used more than 0.25 GiB of memory",
    }
    spec = own(tmp_path, FAULTS + FORMS[form], "g")
    limits = setup(spec, seconds=600, memory_gib=0.25, processes=1)
    rewards, later = in_pool(limits, request("a", *causes, "abc"), request("ab"))
    assert totals(rewards + later) == [1, *[None] * len(causes), 3, 2]
    for reward, cause in zip(rewards[1:], causes.values(), strict=False):
        assert cause in reward.error
    assert 'raise KeyError("no grader")' in rewards[1].traceback
    assert "mine.py" in rewards[3].traceback


def test_the_sound_samples_of_a_failed_group_are_still_compared_with_each_other(tmp_path):
    source = "def f(completions): return [int(c) - min(map(int, completions)) for c in completions]"
    (rewards,) = in_pool(setup(own(tmp_path, source), processes=1), request("5", "x", "7"))
    assert totals(rewards) == [0, None, 2]


def test_a_reward_that_cannot_score_one_sample_reports_the_error_of_its_group(tmp_path):
    source = "from statistics import stdev\ndef f(completions): return [stdev(map(int, completions))] * 4"
    (rewards,) = in_pool(setup(own(tmp_path, source), processes=1), request("1", "-2", "x", "3"))
    assert totals(rewards) == [None] * 4
    assert all("invalid literal for int() with base 10: 'x'" in reward.error for reward in rewards)


@pytest.mark.parametrize(
    "form", ["def f(completions): time.sleep", "async def f(completions): await asyncio.sleep"]
)
def test_a_call_with_a_group_has_the_time_limit_for_each_sample(tmp_path, form):
    source = (
        f"import asyncio, time\n{form}(len(completions) / 4); return [len(completions)] * len(completions)"
    )
    (rewards,) = in_pool(setup(own(tmp_path, source), seconds=1), request(*"abcdef"))
    assert totals(rewards) == [6] * 6


def test_an_async_call_that_only_waited_for_others_is_not_blamed(tmp_path):
    source = """
        import asyncio
        turn = asyncio.Lock()
        async def g(completion):
            async with turn:
                await asyncio.sleep(0.4)
                return 1
    """
    (rewards,) = in_pool(setup(own(tmp_path, source, "g"), seconds=1, processes=1), request(*"abcd"))
    assert totals(rewards) == [1] * 4


def test_a_stall_of_the_pool_is_not_blamed_on_a_sample(tmp_path):
    async def score():
        async with RewardPool(setup(own(tmp_path, "def f(completion): return 1"), seconds=60)) as pool:
            loop, process = asyncio.get_running_loop(), pool._idle[0]
            scoring, clock = asyncio.create_task(pool.score(request("a"))), loop.time
            while process.is_idle:  # noqa: ASYNC110
                await asyncio.sleep(0)
            loop.time = lambda: clock() + 100
            return await scoring

    assert totals(asyncio.run(score())) == [1]


def test_async_calls_overlap_up_to_the_limit(tmp_path):
    source = """
        import asyncio
        meeting, running = asyncio.Barrier(4), set()
        async def f(completion):
            running.add(completion)
            await meeting.wait()
            most = len(running)
            await meeting.wait()
            running.remove(completion)
            return most
    """
    (rewards,) = in_pool(setup(own(tmp_path, source), concurrency=4, processes=1), request(*"abcdefgh"))
    assert totals(rewards) == [4] * 8


def test_plain_calls_run_side_by_side_in_as_many_processes_as_allowed(tmp_path):
    source = """
        import os, pathlib, time
        HERE = pathlib.Path(__file__).parent
        def f(completion):
            (HERE / f"{os.getpid()}.pid").touch()
            while len(list(HERE.glob("*.pid"))) < 2:
                time.sleep(0.01)
            return os.getpid()
    """
    (rewards,) = in_pool(setup(own(tmp_path, source), processes=2, seconds=600), request(*"abcdef"))
    assert set(totals(rewards)) == set(noted_pids(tmp_path))
    assert (len(noted_pids(tmp_path)), alive(noted_pids(tmp_path))) == (2, [])


def test_an_async_call_that_waits_too_long_leaves_no_child(tmp_path):
    source = """
        import asyncio, pathlib
        async def f(completion):
            if completion == "waits":
                child = await asyncio.create_subprocess_exec("sleep", "3600")
                pathlib.Path(__file__).with_name(f"{child.pid}.pid").touch()
                await child.wait()
            return 1
    """

    async def score():
        async with RewardPool(setup(own(tmp_path, source), seconds=2)) as pool:
            rewards = await pool.score(request("a", "waits"))
            return rewards + await pool.score(request("b")), alive(noted_pids(tmp_path))

    rewards, survivors = asyncio.run(score())
    assert (totals(rewards), survivors) == ([1, None, 1], [])
    assert "timed out after 2 s" in rewards[1].error
    assert "await child.wait()" in rewards[1].traceback


def test_a_process_that_died_while_idle_costs_no_sample(tmp_path):
    async def score():
        async with RewardPool(
            setup(own(tmp_path, "import os\ndef f(completion): return os.getpid()"))
        ) as pool:
            (first,) = await pool.score(request("a"))
            process = psutil.Process(int(first.total))
            watchdog = process.parent()
            process.kill()
            await asyncio.to_thread(wait_until, lambda: not alive([watchdog.pid]))
            return first, *await pool.score(request("a"))

    first, second = asyncio.run(score())
    assert second.total not in (None, first.total)


def test_a_process_is_light_and_runs_rewards_on_its_main_thread(tmp_path, capfd):
    source = """
        import signal, sys
        def f(completion):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            print("from the reward")
            return len({"torch", "ray", "transformers", "sympy", "httpx"} & set(sys.modules))
    """
    (rewards,) = in_pool(setup(own(tmp_path, source), RewardSpec(name="numeric")), request("4" * 10**6))
    assert rewards[0].parts == {"f": 0, "numeric": 0}
    assert capfd.readouterr() == ("", "from the reward\n")


@pytest.mark.parametrize(
    ("source", "start_seconds", "message"),
    [
        ("import not_installed_anywhere", 600, "ModuleNotFoundError"),
        ("import os; os._exit(4)", 600, "loading the rewards ended its process with exit status 4"),
        ("import time; time.sleep(3600)", 1, "did not load within 1 s"),
    ],
)
def test_a_file_that_does_not_load_is_bad_input(tmp_path, source, start_seconds, message):
    before = set(psutil.Process().children())
    with pytest.raises(BadInput, match=message):
        in_pool(setup(own(tmp_path, source)).model_copy(update={"start_seconds": start_seconds}))
    assert set(psutil.Process().children()) <= before


def test_nothing_outlives_an_owner_that_is_killed(tmp_path, pytestconfig):
    script = (
        "import sys; from tests.workers.rewards.rig import *\n"
        "in_pool(setup(RewardSpec(name=sys.argv[1]), seconds=3600), request('stuck'))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, own(tmp_path, STUCK).name], cwd=pytestconfig.rootpath
    ) as owner:
        try:
            wait_until(lambda: len(noted_pids(tmp_path)) == 3)
            architecture = [process.pid for process in psutil.Process(owner.pid).children(recursive=True)]
        finally:
            owner.kill()
    wait_until(lambda: not alive(architecture + noted_pids(tmp_path)))
