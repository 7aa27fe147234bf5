import asyncio
import textwrap
import time

import psutil

from paceline.protocol.config.rewards import RewardSpec, ScoringSpec
from paceline.protocol.messages import RewardRequest, RewardSetup, Row
from paceline.workers.rewards.pool import RewardPool

ROW = Row(prompt="2 + 2?", answer="4", columns={"tests": ["a", "b"]})


def own(folder, source, name="f", **keys):
    (folder / "mine.py").write_text(textwrap.dedent(source))
    return RewardSpec(name=f"{folder}/mine.py:{name}", **keys)


def request(*completions, row=ROW, **others):
    count = len(completions)
    fields = {"completion_ids": [[7, 2]] * count, "truncated": [False] * count} | others
    return RewardRequest(row=row, completions=completions, **fields)


def totals(rewards):
    return [reward.total for reward in rewards]


def setup(*specs, **scoring):
    return RewardSetup(rewards=specs, scoring=ScoringSpec(**scoring))


def in_pool(setup, *requests):
    """Returns the rewards of each request, scored one after another by one pool."""

    async def score():
        async with RewardPool(setup) as pool:
            return [await pool.score(each) for each in requests]

    return asyncio.run(score())


def noted_pids(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


def alive(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, pids))


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


# It notes its own process, a child, and an orphan in a session of its own, and then never returns.
STUCK = """
import os, pathlib, subprocess

HERE = pathlib.Path(__file__).parent

def get_stuck():
    (HERE / f"{os.getpid()}.pid").touch()
    child = subprocess.Popen(["sleep", "3600"])
    script = "sleep 3600 >/dev/null & echo $!"
    orphan = int(subprocess.check_output(["sh", "-c", script], start_new_session=True))
    for pid in (child.pid, orphan):
        (HERE / f"{pid}.pid").touch()
    while True:
        pass

def f(completion):
    return get_stuck() if completion == "stuck" else len(completion)
"""
