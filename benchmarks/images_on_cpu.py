"""One GRPO step of SmolVLM on the CPU, with each role's estimated memory beside its peak.

`python -m benchmarks.images_on_cpu [overrides]` takes three small drawings, and four samples of each.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import ray
from PIL import Image, ImageDraw

from benchmarks.measuring import print_setting, print_table
from paceline.protocol.config.job_file import load_job
from paceline.services.controller.job import run_plan
from paceline.services.plan.layout import make_layout
from paceline.services.plan.limits.cluster import GIB, Cluster
from paceline.services.plan.memory.budget import plan_memory
from paceline.services.plan.plan import make_plan
from paceline.services.run.logger import Observer

SIZES = [(64, 64), (96, 48), (48, 96)]
JOB = """
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: {train: rows.jsonl}
reward: reward.py:length
algorithm: {name: grpo, group_size: 4}
prompts_per_step: 3
steps: 1
device: cpu
output: run
"""


def write_job(folder):
    with (folder / "rows.jsonl").open("w") as rows:
        for index, size in enumerate(SIZES):
            image = Image.new("RGB", size, "white")
            ImageDraw.Draw(image).ellipse((4, 4, 19, 19), ("red", "green", "blue")[index])
            image.save(folder / f"{index}.png")
            print(json.dumps({"prompt": "What is this? Be brief.", "image": f"{index}.png"}), file=rows)
    (folder / "reward.py").write_text("def length(completion):\n    return -len(completion) / 100\n")
    (folder / "job.yaml").write_text(JOB)
    return folder / "job.yaml"


def peak_bytes(actor):
    """This is the most that its process has had resident."""
    status = Path(f"/proc/{actor['Pid']}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])


class Report(Observer):
    def __init__(self, estimates):
        self._estimates = estimates

    def on_metrics(self, metrics):
        actors = {each["ActorClassName"]: each for each in ray._private.state.actors().values()}
        rows = [
            [role, f"{size / GIB:.1f}", f"{peak_bytes(actors[f'{role.title()}Actor']) / GIB:.1f}"]
            for role, size in self._estimates.items()
        ]
        print_table(["Role", "Estimate, GiB", "Peak, GiB"], rows)
        times = metrics.phase_seconds | {"step": metrics.step_seconds}
        print_table(["Phase", "Seconds"], [[phase, f"{seconds:.1f}"] for phase, seconds in times.items()])


def main(overrides):
    print_setting("transformers")
    with tempfile.TemporaryDirectory() as folder:
        plan = make_plan(load_job(write_job(Path(folder)), overrides))
        visuals = [plan.multimodal.visuals(each.media, each.where)[0] for each in plan.train.prompts]
        tiles = [tile.key for visual in visuals for tile in visual.tiles]
        memory = plan_memory(plan, make_layout(plan.job, Cluster.of(0)), None)
        print(f"{len(tiles)} tiles, of which {len(set(tiles))} differ; {memory.describe()}\n", flush=True)
        run_plan(plan, Report(memory.cpu_bytes))


if __name__ == "__main__":
    main(sys.argv[1:])
