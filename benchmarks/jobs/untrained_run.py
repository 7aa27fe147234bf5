"""A run folder to export from, made without training, which for a 4B model would need a GPU and 135 GiB."""

import torch

from paceline.protocol.config.job_file import dump_job
from paceline.services.jobs import plan_job
from paceline.services.plan.plan import lora_setup
from paceline.services.run.checkpoints import saving
from paceline.services.run.folder import RunFolder
from paceline.services.run.manifest import Position, manifest_at, record_precision
from paceline.workers.engine.state.storage import load_stored, save_state
from paceline.workers.hf.lora_tensors import trained_shapes


def write_run(path, output):
    """Its checkpoint has what a GPU job trains, in float32, but no moments, which an export never opens."""
    plan = plan_job(path, output=str(output))
    folder = RunFolder.of(plan.job)
    folder.create()
    folder.job.write_text(dump_job(plan.job))
    record_precision(folder, "bfloat16")
    lora = lora_setup(plan.job, plan.model, None)
    shapes = trained_shapes(plan.model.shape, lora) if lora else plan.model.shape.shapes
    weights = {name: torch.zeros(shape) for name, shape in shapes.items()}
    load_stored(weights, plan.model.stored)
    with saving(folder.checkpoints, manifest_at(Position(step=1), plan), keep=1) as checkpoint:
        save_state({f"weight/{name}": weight for name, weight in weights.items()}, checkpoint / "trainer")
