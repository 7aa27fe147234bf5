"""A job's plan, as `paceline check` prints it."""

from rich.table import Column, Table

from protocol.errors import BadInput
from services.cli.text import plain
from services.controller.layout import make_layout
from services.controller.memory import plan_memory
from services.plan import Plan
from services.run.folder import RunFolder
from services.run.resume import find_resume
from workers.hardware import inspect_gpus, visible_gpus


def plan_summary(plan: Plan) -> Table:
    job, shape, folder = plan.job, plan.model.shape, RunFolder.of(plan.job)
    rows, resume = len(plan.train.prompts), find_resume(folder, plan)
    machine, warnings = _on_this_machine(plan)
    start = f"resumes after step {resume.position.step}" if resume.checkpoint else "starts at step 0"
    batch = f"{job.prompts_per_step} prompts x {job.algorithm.group_size} samples"
    lines = [
        ("model", f"{job.model} ({shape.parameters / 1e6:,.1f}M parameters, context {shape.context:,})"),
        ("data", f"{rows:,} training and {len(plan.held_out.prompts):,} held-out rows"),
        (
            "longest prompt",
            f"{plan.longest_prompt:,} tokens, and up to {job.rollout.max_new_tokens:,} new ones",
        ),
        ("first prompt", plan.model.tokenizer.decode(plan.train.prompts[0].ids)),
        ("reward", ", ".join(f"{reward.name} x {reward.weight:g}" for reward in job.reward)),
        ("steps", f"{plan.steps:,} of {job.algorithm.name}, {batch}"),
        ("passes", f"{plan.steps * job.prompts_per_step / rows:.3g} over the training rows"),
        ("output", f"{folder.path} ({'finished' if resume.is_finished else start})"),
        ("on this machine", machine),
        *(("changed", change) for change in resume.changes),
        *(("warning", warning) for warning in (*plan.warnings, *warnings, *resume.damaged.values())),
    ]
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, text in lines:
        table.add_row(name, plain(text, "yellow" if name == "warning" else "", limit=600))
    return table


def _on_this_machine(plan: Plan) -> tuple[str, list[str]]:
    """A job may be meant for a cluster, so not fitting here is no error."""
    gpus = visible_gpus()
    try:
        layout = make_layout(plan.job, len(gpus))
        if (needed := sum(bundle.get("GPU", 0) for bundle in layout.bundles)) > len(gpus):
            raise BadInput(f"the number of GPUs is {len(gpus)}, and the job needs {needed:g}")
        memory = plan_memory(plan, layout, inspect_gpus(gpus).gpu_bytes if layout.device == "cuda" else None)
    except BadInput as error:
        return "it cannot run", [f"on this machine, {error}"]
    return f"{layout.describe()}; {memory.describe()}", layout.warnings
