"""Planning GPU memory, so that a job needs no tuning, and one that cannot fit is told what would."""

from paceline.protocol.errors import BadInput
from paceline.services.plan.layout import Layout, make_layout
from paceline.services.plan.memory.budget import GPU_BUDGET, DoesNotFit, MemoryPlan, divide_card, divide_host
from paceline.services.plan.memory.inputs import GIB, Demand
from paceline.services.plan.memory.suggestion import advice
from paceline.services.plan.plan import Plan

__all__ = ["GIB", "GPU_BUDGET", "H100_GIB", "Demand", "MemoryPlan", "plan_cluster", "plan_memory"]

H100_GIB = 79.1  # what is free on an idle 80 GB card


def plan_memory(plan: Plan, layout: Layout, card_bytes: int | None) -> MemoryPlan:
    """`card_bytes` is None on the CPU."""
    demand = Demand.of(plan)
    return divide_host(demand, layout) if card_bytes is None else _fit(demand, layout, card_bytes)


def plan_cluster(demand: Demand, gpus: float, card_bytes: int) -> tuple[Layout, MemoryPlan]:
    """For a cluster that is only asked about. It is taken to have vLLM."""
    layout = make_layout(demand.job, gpus, family=demand.shape.family, assume_vllm=True)
    return layout, _fit(demand, layout, card_bytes)


def _fit(demand: Demand, layout: Layout, card_bytes: int) -> MemoryPlan:
    try:
        if layout.gpus > layout.cluster_gpus:
            raise DoesNotFit(
                f"the number of GPUs is {layout.cluster_gpus:g}, and the job needs {layout.gpus}"
            )
        return divide_card(demand, layout, card_bytes)
    except DoesNotFit as error:
        raise BadInput(f"{error}. {advice(demand, layout, card_bytes)}") from None
