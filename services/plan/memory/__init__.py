"""Planning GPU memory, so that a job needs no tuning, and one that cannot fit is told what would."""

from paceline.protocol.errors import BadInput
from paceline.services.plan.layout import Layout, make_layout
from paceline.services.plan.memory.budget import GPU_BUDGET, DoesNotFit, MemoryPlan, budget_gpu, budget_host
from paceline.services.plan.memory.inputs import GIB, MemoryInputs
from paceline.services.plan.memory.suggestion import advice
from paceline.services.plan.plan import Plan

__all__ = ["GIB", "GPU_BUDGET", "H100_GIB", "Demand", "MemoryPlan", "plan_cluster", "plan_memory"]

H100_GIB = 79.1  # what is free on an idle 80 GB card


def plan_memory(plan: Plan, layout: Layout, gpu_capacity: int | None) -> MemoryPlan:
    """`gpu_capacity` is None on the CPU."""
    memory_inputs = MemoryInputs.of(plan)
    return (
        budget_host(memory_inputs, layout)
        if gpu_capacity is None
        else _fit(memory_inputs, layout, gpu_capacity)
    )


def plan_cluster(memory_inputs: MemoryInputs, gpus: float, gpu_capacity: int) -> tuple[Layout, MemoryPlan]:
    """For a cluster that is only asked about. It is taken to have vLLM."""
    layout = make_layout(
        memory_inputs.job, gpus, architecture=memory_inputs.shape.architecture, assume_vllm=True
    )
    return layout, _fit(memory_inputs, layout, gpu_capacity)


def _fit(memory_inputs: MemoryInputs, layout: Layout, gpu_capacity: int) -> MemoryPlan:
    try:
        if layout.gpus > layout.cluster_gpus:
            raise DoesNotFit(
                f"the number of GPUs is {layout.cluster_gpus:g}, and the job needs {layout.gpus}"
            )
        return budget_gpu(memory_inputs, layout, gpu_capacity)
    except DoesNotFit as error:
        raise BadInput(f"{error}. {advice(memory_inputs, layout, gpu_capacity)}") from None
