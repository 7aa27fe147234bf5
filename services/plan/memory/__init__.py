"""GPU memory is planned, so that a job needs no tuning, and one that cannot fit is told what would."""

from paceline.protocol.errors import BadInput
from paceline.services.plan.layout import Layout, make_layout
from paceline.services.plan.memory.budget import GPU_BUDGET, DoesNotFit, MemoryPlan, budget_gpu, budget_host
from paceline.services.plan.memory.inputs import GIB, MemoryInputs
from paceline.services.plan.memory.suggestion import advice
from paceline.services.plan.plan import Plan

__all__ = ["GIB", "GPU_BUDGET", "H100_GIB", "MemoryInputs", "MemoryPlan", "plan_cluster", "plan_memory"]

H100_GIB = 79.1  # what is free on an idle 80 GB card


def plan_memory(plan: Plan, layout: Layout, gpu_capacity: int | None) -> MemoryPlan:
    """`gpu_capacity` is None on the CPU."""
    inputs = MemoryInputs.of(plan)
    return budget_host(inputs, layout) if gpu_capacity is None else _fit(inputs, layout, gpu_capacity)


def plan_cluster(inputs: MemoryInputs, gpus: float, gpu_capacity: int) -> tuple[Layout, MemoryPlan]:
    """Plan for a cluster that is only asked about. It is taken to have vLLM."""
    layout = make_layout(inputs.job, gpus, architecture=inputs.shape.architecture, assume_vllm=True)
    return layout, _fit(inputs, layout, gpu_capacity)


def _fit(inputs: MemoryInputs, layout: Layout, gpu_capacity: int) -> MemoryPlan:
    try:
        if layout.gpus > layout.cluster_gpus:
            raise DoesNotFit(
                f"the number of GPUs is {layout.cluster_gpus:g}, and the job needs {layout.gpus}"
            )
        return budget_gpu(inputs, layout, gpu_capacity)
    except DoesNotFit as error:
        if not layout.assignments["trainer"]:  # The advice is about layouts for training.
            raise
        raise BadInput(f"{error}. {advice(inputs, layout, gpu_capacity)}") from None
