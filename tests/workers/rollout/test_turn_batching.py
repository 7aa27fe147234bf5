import asyncio
from itertools import chain

from tests.workers.rollout.rig import gap
from tests.workers.rollout.test_architectures import PlainRig


def test_turns_join_a_running_one_end_before_it_and_are_sampled_as_if_alone(tiny, device):
    rig, ended = PlainRig(tiny("llama")), []
    rig.stop_ids = []
    long, short = (
        {"prompts": [[5, 6, 7]], "tokens": 200},
        {"prompts": [[8], list(range(20, 45))], "tokens": 3},
    )

    async def turn(name, options, after=0.0):
        await asyncio.sleep(after)
        batches = await rig.sample(**options, are_turns=True)
        ended.append(name)
        return batches

    async def together():
        greedy = short | {"temperature": 0}
        return await asyncio.gather(
            turn("long", long), turn("short", short, 1e-3), turn("greedy", greedy, 2e-3)
        )

    with asyncio.Runner() as runner, rig.serving(runner.run, "transformers", device):
        *joined, _ = runner.run(together())
        alone = [runner.run(rig.sample(**options)) for options in (long, short)]
    assert ended == ["short", "long", "greedy"]  # Another temperature cannot share a batch.
    for batch, expected in zip(chain(*joined), chain(*alone), strict=True):
        assert batch.completion_ids() == expected.completion_ids()
        assert gap(batch, rig.policy).max() < 1e-4
