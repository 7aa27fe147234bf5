"""What a step costs the host apart from models, at a workload's batch and at ten times that. Needs no GPU."""

from dataclasses import replace

import ray

from benchmarks.measuring import measure, print_setting, print_table
from benchmarks.workloads import GROUP_SIZE, MATH
from paceline.protocol.batch import Batch, Completion
from paceline.protocol.config.job import JobSpec
from paceline.protocol.messages import Reward, Row
from paceline.services.cluster.connection import ray_cluster
from paceline.services.controller.reports.samples import sample_records
from paceline.services.controller.scoring.group_scorer import ScoredGroup, training_batch
from paceline.services.data.order import draws
from paceline.services.plan.memory.budget import GPU_BUDGET
from paceline.workers.engine.kernels.attention_ops import tiles
from paceline.workers.engine.packing.rows import Packer

JOB = JobSpec(model="unused", data={"train": "unused"}, reward="exact")


def stages(workload):
    prompts = workload.prompt_ids(workload.prompts)
    samples = [
        [Completion([7] * n, [-1.0] * n, [0] * n, False) for n in sizes] for sizes in workload.lengths()
    ]
    rewards, advantages = [Reward(total=1, parts={})] * GROUP_SIZE, [1.0] * GROUP_SIZE

    def collect():
        """From the rollout engines' lists, through the object store, to the controller."""
        batches = (ray.get(ray.put(Batch.of_group(*group))) for group in zip(prompts, samples, strict=True))
        drawn = draws(0, len(prompts), 0, len(prompts), GROUP_SIZE)
        return [
            ScoredGroup(
                draw,
                Row(prompt="p"),
                batch,
                [str(ids) for ids in batch.completion_ids()],
                rewards,
                advantages,
            )
            for draw, batch in zip(drawn, batches, strict=True)
        ]

    groups = collect()
    batch = training_batch(groups, JOB, 1)

    def pack():
        packer = Packer(batch, batch.tokens.loss_mask)
        rows = [packer.row(trees, 64) for trees in packer.plan(GPU_BUDGET, ranks=1)[0]]
        return [(tiles(row.segments), batch.tokens[row.token_indices]) for row in rows]

    return {
        "Collecting groups (overlaps sampling)": collect,
        "Joining and sending the batch": lambda: ray.get(ray.put(training_batch(groups, JOB, 1))),
        "Packing": pack,
        "Sample records": lambda: [record.model_dump_json() for record in sample_records(1, groups)],
    }


def main():
    print_setting("ray", "tensordict")
    with ray_cluster():
        once, tenfold = (
            {name: measure(work, 9).seconds * 1e3 for name, work in stages(workload).items()}
            for workload in (MATH, replace(MATH, prompts=10 * MATH.prompts))
        )
    for times in (once, tenfold):
        times["All"] = sum(times.values())
    rows = [
        [name, f"{ms:.1f}", f"{tenfold[name]:.1f}", f"{tenfold[name] / ms:.1f}"] for name, ms in once.items()
    ]
    print_table(["ms", "`math`", "Ten times `math`", "Ratio"], rows)


if __name__ == "__main__":
    main()
