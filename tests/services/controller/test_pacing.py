"""Steps over a simulated engine, on a simulated clock."""

import asyncio
import random
import selectors
from collections import deque
from statistics import fmean

import pytest

from paceline.services.controller.rollout.pacing import Pacer

TICK = 1 / 64


class SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout):
        self.now += timeout
        return super().select(0)


def simulated(work):
    selector = SkippingSelector()
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
        runner.get_loop().time = lambda: selector.now
        return runner.run(work)


def sampling_times(max_staleness, lengths, *, paced=True):
    """A length is in seconds of the engine, which runs all batches at once and pauses for training."""

    async def sample(seconds, is_running):
        for _ in range(round(seconds / TICK)):
            await is_running.wait()
            await asyncio.sleep(TICK)

    async def steps():
        now, is_running = asyncio.get_running_loop().time, asyncio.Event()
        pacer, left, batches, times = Pacer(max_staleness), deque(lengths), deque(), []
        while left or batches:
            while left and len(batches) <= max_staleness:
                batches.append(asyncio.create_task(sample(left.popleft(), is_running)))
            is_running.set()
            started = now()
            await (pacer.sample(list(batches)) if paced else batches[0])
            times.append(now() - started)
            assert batches.popleft().done()
            is_running.clear()
            await asyncio.sleep(5)
        return times

    return simulated(steps())


@pytest.mark.parametrize("max_staleness", [2, 3, 7])
def test_batches_that_would_end_together_give_even_steps_in_the_same_time(max_staleness):
    batches = max_staleness + 1
    lengths, middle = [12] * 6 * batches, slice(batches, 5 * batches)
    unpaced = sampling_times(max_staleness, lengths, paced=False)[middle]
    paced = sampling_times(max_staleness, lengths)[middle]
    assert max(unpaced) == pytest.approx(batches * fmean(unpaced), rel=0.05)
    assert paced == pytest.approx([fmean(unpaced)] * len(paced), rel=0.05)


def test_steps_stay_even_when_lengths_vary():
    draw = random.Random(0)
    times = sampling_times(2, [draw.uniform(10, 14) for _ in range(60)])[1:-2]
    assert max(times) < 2 * fmean(times)
    assert fmean(times) < 14 / 3


def test_one_slow_batch_does_not_slow_the_later_steps():
    times = sampling_times(2, [600] + [12] * 20)
    assert max(times[1:]) <= 12 + TICK  # No step waits with nothing left to sample.
    assert times[9:-2] == pytest.approx([4] * 10, rel=0.05)


def test_a_failure_comes_in_the_step_of_its_batch():
    async def fail():
        await asyncio.sleep(4)
        raise ValueError("the second")

    async def steps():
        pacer = Pacer(2)
        batches = [asyncio.create_task(each) for each in (asyncio.sleep(3), fail(), asyncio.sleep(9))]
        await pacer.sample(batches)
        with pytest.raises(ValueError, match="the second"):
            await pacer.sample(batches[1:])

    simulated(steps())
