"""This maps each algorithm's name to its loss."""

from paceline.protocol.config.algorithms.base import Algorithm
from paceline.workers.algorithms.custom import CustomPairLoss, CustomPolicyLoss, CustomSftLoss
from paceline.workers.algorithms.losses.base import Objective
from paceline.workers.algorithms.losses.distill import DistillLoss
from paceline.workers.algorithms.losses.kto import KtoLoss
from paceline.workers.algorithms.losses.policy_gradient import CispoLoss, GspoLoss, PolicyGradientLoss
from paceline.workers.algorithms.losses.preference import (
    CpoLoss,
    DpoLoss,
    OrpoLoss,
    RewardModelLoss,
    SimpoLoss,
)
from paceline.workers.algorithms.losses.sft import SftLoss
from paceline.workers.algorithms.losses.value import ValueLoss

LOSSES: dict[str, type[Objective]] = {
    **dict.fromkeys(("grpo", "dr_grpo", "dapo", "rloo", "reinforce_pp", "ppo"), PolicyGradientLoss),
    "gspo": GspoLoss,
    "cispo": CispoLoss,
    "sft": SftLoss,
    "dpo": DpoLoss,
    "simpo": SimpoLoss,
    "cpo": CpoLoss,
    "orpo": OrpoLoss,
    "kto": KtoLoss,
    "reward_model": RewardModelLoss,
    "distill": DistillLoss,
}
_CUSTOM_LOSSES: dict[str, type[Objective]] = {"sft": CustomSftLoss, "dpo": CustomPairLoss}


def make_objective(
    spec: Algorithm, version: int = 0, max_new_tokens: int = 1, *, scalar_head: bool = False
) -> Objective:
    kind = LOSSES[spec.name]
    if scalar_head and not spec.trains_scalar_head:
        kind = ValueLoss
    elif "loss" in spec.files():
        kind = _CUSTOM_LOSSES.get(spec.name, CustomPolicyLoss)
    return kind(spec, version, max_new_tokens)
