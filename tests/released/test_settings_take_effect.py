"""Each key here changes what a job does. The other keys are tested with the code that honours them."""

import json

import pytest

from paceline.protocol.errors import JobFailed
from paceline.services.plan.lora import peft_config
from paceline.services.plan.plan import make_plan
from tests.services.jobs import records, run_job, tiny_job
from tests.services.pictures import movie
from tests.services.tool_user import lookup_job, save_tool_user

EVERY_FOURTH_FAILS = """
calls = 0

def score(completion):
    global calls
    calls += 1
    return 1 / (calls % 4)
"""
SLOW_TOOL = '''
import time

def find(key: str) -> str:
    """Looks a key up.

    Args:
        key: The key.
    """
    time.sleep(20)
    return "0"
'''


def test_max_frames_bounds_a_videos_frames(tmp_path, tiny):
    (tmp_path / "a.mp4").write_bytes(movie(frames=20, rate=2))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "<video>What?", "video": "a.mp4"}))

    def pairs_of_frames(**vision):
        data = {"train": "rows.jsonl", "eval": []}
        plan = make_plan(tiny_job(tmp_path, tiny("qwen3_5"), data=data, vision=vision))
        [prompt] = plan.train.prompts
        return plan.multimodal.visuals(prompt.media, prompt.where)[0].grid[0]

    assert (pairs_of_frames(), pairs_of_frames(max_frames=4)) == (10, 2)


@pytest.mark.parametrize("rslora", [False, True])
def test_rslora_reaches_the_exported_adapter(tmp_path, tiny, rslora):
    plan = make_plan(tiny_job(tmp_path, tiny(), lora={"rank": 4, "rslora": rslora}))
    assert peft_config(plan.lora, plan.model.shape, plan.model.source)["use_rslora"] == rslora


@pytest.mark.usefixtures("warm_cluster")
def test_truncated_samples_are_masked_and_a_lower_failure_share_stops_the_job(tmp_path, tiny):
    (tmp_path / "flaky.py").write_text(EVERY_FOURTH_FAILS)
    settings = {
        "reward": "flaky.py:score",
        "scoring": {"max_failure_share": 0.2, "processes": 1},
        "algorithm": {"mask_truncated": True},
        "rollout": {"max_new_tokens": 1},
        "data": {"eval": []},
    }
    with pytest.raises(JobFailed, match="8 of the last 32 samples failed"):
        run_job(tiny_job(tmp_path, tiny(), steps=5, **settings))
    truncated = [step for step in records(tmp_path / "run", "metrics") if step["truncated_share"] == 1]
    assert {step["skipped"] for step in truncated} == {"no_tokens"}


@pytest.mark.full
@pytest.mark.usefixtures("warm_cluster")
def test_call_seconds_ends_a_slow_tool_call(tmp_path, tmp_path_factory):
    (tmp_path / "slow.py").write_text(SLOW_TOOL)
    rollout = {"tools": "slow.py:find", "call_seconds": 0.2}
    run_job(lookup_job(tmp_path, save_tool_user(tmp_path_factory.mktemp("model")), rollout, steps=1))
    assert records(tmp_path / "run", "metrics")[0]["tool_failure_share"] == 1
