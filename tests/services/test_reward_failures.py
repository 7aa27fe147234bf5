import pytest

from protocol.errors import JobFailed
from protocol.messages import Reward
from services.controller.reward_failures import WINDOW, FailureWatch

SCORED, ABSTAINED = Reward(total=1, parts={}), Reward(total=None, parts={}, abstains=True)
FAILED = Reward(total=None, parts={}, error="it raised KeyError", traceback="Traceback: line 3")


def test_a_high_share_of_failures_stops_the_job_with_the_traceback():
    watch = FailureWatch(0.5)
    watch.check([FAILED] * 49 + [SCORED] * 41 + [ABSTAINED] * 10)
    with pytest.raises(JobFailed, match=r"50 of the last 100 .* it raised KeyError\nTraceback: line 3"):
        watch.check([FAILED] * 50 + [SCORED] * 50)


def test_small_steps_are_judged_together():
    watch = FailureWatch(0.5)
    for _ in range(WINDOW // 4 - 1):
        watch.check([FAILED, FAILED, FAILED, SCORED])
    with pytest.raises(JobFailed, match=f"of the last {WINDOW}"):
        watch.check([FAILED, SCORED, SCORED, SCORED])
