import asyncio
import json
import sys
import uuid

import pytest

from paceline.protocol.config.rollout import AgentSpec
from paceline.protocol.episodes import AgentStart, EnvironmentSetup
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.workers.episodes.loading import EpisodeCode
from paceline.workers.episodes.program_files import program_digests
from tests.workers.episodes.rig import in_pool, setup_of
from tests.workers.rewards.rig import STUCK, alive, noted_pids

URL = "http://127.0.0.1:1/v1"  # Nothing calls it.
AGENT = f"""{STUCK}
import ctypes, json, sys

def act(prompt):
    if prompt == "hang":
        get_stuck()
    if prompt == "crash":
        ctypes.string_at(0)
    if prompt == "leave a child":
        (HERE / f"{{subprocess.Popen(['sleep', '3600'], start_new_session=True).pid}}.pid").touch()
        return 1
    if prompt == "flood":
        os.write(1, b"x" * 2**22 + b"\\n")
        return 1
    return json.loads(prompt)

async def later(prompt):
    return act(prompt)

def noting(base_url, api_key, model, messages, answer, seed, level, depth: int):
    (HERE / "seen").write_text(json.dumps([locals(), dict(os.environ)]))

def unaware():
    (HERE / "seen").write_text(json.dumps([None, dict(os.environ)]))

if __name__ == "__main__":
    row = json.load(sys.stdin)
    (HERE / "seen").write_text(json.dumps([row, dict(os.environ)]))
    print("thinking", json.dumps(act(row["prompt"])), "", sep="\\n")
"""

LEAVING = """
import asyncio, functools, os, pathlib, threading, time

async def task():
    try:
        await asyncio.sleep(3600)
    finally:
        await asyncio.sleep(0)
        pathlib.Path(__file__).with_name("cancelled").touch()

async def stubborn():
    while True:
        try:
            await asyncio.sleep(3600)
        except asyncio.CancelledError:
            pass

async def leave(api_key, prompt):
    await asyncio.to_thread(int)  # This leaves an idle thread, as OpenAI's async client does.
    if prompt in ("task", "stubborn"):
        leave.task = asyncio.create_task(globals()[prompt]())
    if prompt == "thread":
        threading.Thread(target=time.sleep, args=[3600], daemon=True).start()
    if prompt == "busy executor":
        asyncio.get_running_loop().run_in_executor(None, time.sleep, 3600)
    return os.getpid()

@functools.cache
def client():
    return os.environ["OPENAI_API_KEY"]

def cached():
    return int(client())
"""


def agent_setup(folder, name, **others):
    file = folder / "mine.py"
    agent = AgentSpec(command=[sys.executable, str(file)]) if name == "command" else f"{file}:{name}"
    return setup_of(folder, AGENT, agent=agent, **others)


async def play(pool, prompt, key="key"):
    row, name = Row(prompt=prompt, answer="4", columns={"level": 2, "model": "a column"}), uuid.uuid4().hex
    result = await pool.play(AgentStart(episode=name, row=row, seed=5, base_url=URL, api_key=key, model="m"))
    await pool.end(name)
    return result


@pytest.mark.parametrize("name", ["later", "command", pytest.param("act", marks=pytest.mark.full)])
def test_an_agent_gives_its_reward_and_one_that_fails_costs_its_own_episode_and_leaves_nothing(
    tmp_path, name
):
    rewards = {
        "0.5": 0.5,
        '{"score": 2, "steps": 3, "note": "x"}': 2,
        "null": None,
        "leave a child": 1,
        "flood": 1,
    }
    causes = {
        "hang": "the agent gave no result within 2 s (rollout.episode_seconds)",
        "crash": "the agent crashed with signal 11",
        "no JSON": "exit status 1" if name == "command" else "raised JSONDecodeError",
        '"text"': "it returned 'text', not a number",
        "NaN": "the agent gave the reward nan",
    }

    async def scenario(pool):
        results = await asyncio.gather(*(play(pool, prompt) for prompt in (*rewards, *causes)))
        return dict(zip((*rewards, *causes), results, strict=True)), alive(noted_pids(tmp_path))

    results, survivors = in_pool(agent_setup(tmp_path, name, seconds=2), scenario)
    assert {prompt: (results[prompt].score, results[prompt].error) for prompt in rewards} == {
        prompt: (reward, None) for prompt, reward in rewards.items()
    }
    assert [result.parts for result in results.values() if result.parts] == [{"steps": 3}]
    for prompt, cause in causes.items():
        assert cause in results[prompt].error
        assert results[prompt].is_at_fault == (prompt != "NaN")
        assert results[prompt].has_raised == (prompt == "no JSON")
    assert "json.loads(prompt)" in results["no JSON"].traceback
    assert (len(noted_pids(tmp_path)), survivors) == (4, [])


@pytest.mark.parametrize("left", ["task", "stubborn", "thread", "busy executor"])
def test_what_an_episode_leaves_running_does_not_reach_the_next(tmp_path, left):
    async def scenario(pool):
        pids = [int((await play(pool, prompt)).score) for prompt in ("nothing", left, "nothing")]
        return pids, alive(pids)

    setup = setup_of(tmp_path, LEAVING, agent=f"{tmp_path}/mine.py:leave")
    (first, leaving, last), survivors = in_pool(setup, scenario)
    assert first == leaving != last
    assert survivors == [last]
    assert (tmp_path / "cancelled").exists() == (left == "task")


def test_an_agent_that_keeps_a_client_made_from_the_variables_has_each_episodes_key(tmp_path):
    async def scenario(pool):
        return [(await play(pool, "", key)).score for key in "12"]

    assert in_pool(setup_of(tmp_path, LEAVING, agent=f"{tmp_path}/mine.py:cached"), scenario) == [1, 2]


def test_each_kind_of_agent_gets_its_row_and_access_and_a_command_none_of_our_tokens(tmp_path, monkeypatch):
    def seen(name, **others):
        assert in_pool(agent_setup(tmp_path, name, **others), lambda pool: play(pool, "1")).error is None
        return json.loads((tmp_path / "seen").read_text())

    ours = ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_ADDRESS", "PACELINE_TOKEN", "PYTHONPATH")
    for name in (*ours, "OPENAI_API_KEY", "SEARCH_KEY"):
        monkeypatch.setenv(name, "mock-value")
    task = {"messages": [{"role": "user", "content": "1"}], "answer": "4", "seed": 5, "level": 2}
    access = {"OPENAI_BASE_URL": URL, "OPENAI_API_KEY": "key", "OPENAI_MODEL": "m"}

    arguments, variables = seen("noting", options={"depth": "3"})
    assert arguments == task | {"base_url": URL, "api_key": "key", "model": "m", "depth": 3}
    assert variables["OPENAI_API_KEY"] == "mock-value"
    assert seen("unaware")[1].items() >= access.items()
    row, variables = seen("command")
    assert row == task | {"prompt": "1", "model": "a column"}
    assert variables.items() >= (access | {"SEARCH_KEY": "mock-value"}).items()
    assert not variables.keys() & ours
    assert "127.0.0.1" in variables["no_proxy"].split(",")


def test_a_command_that_prints_no_reward_or_cannot_run_says_so():
    setup = EnvironmentSetup(agent=AgentSpec(command=["echo", "All done."]), seconds=60)
    assert "as its last line, not 'All done.'" in in_pool(setup, lambda pool: play(pool, "1")).error
    with pytest.raises(BadInput, match="there is no program 'not-installed'"):
        EpisodeCode(EnvironmentSetup(agent=AgentSpec(command=["not-installed"]), seconds=60))


def test_an_episode_says_if_its_program_has_changed_since_the_job_or_its_node_started(tmp_path):
    (script := tmp_path / "play.sh").write_text("echo 1")
    agent = AgentSpec(command=["sh", str(script)])
    planned = program_digests(agent.command)

    async def edit(pool):
        changed = []
        for text in ("echo 1", "echo 22"):
            script.write_text(text)
            changed.append((await play(pool, "1")).changed_file)
        return changed

    assert in_pool(EnvironmentSetup(agent=agent, seconds=60), edit) == [None, str(script)]
    restarted = EnvironmentSetup(agent=agent, seconds=60, program_digests=planned)
    assert in_pool(restarted, lambda pool: play(pool, "1")).changed_file == str(script)
