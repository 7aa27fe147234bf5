"""Each algorithm's loss, by name."""

from protocol.algorithms.base import Algorithm
from workers.algorithms.cispo import CispoLoss
from workers.algorithms.cpo import CpoLoss
from workers.algorithms.distill import DistillLoss
from workers.algorithms.dpo import DpoLoss
from workers.algorithms.gspo import GspoLoss
from workers.algorithms.kto import KtoLoss
from workers.algorithms.objective import Objective
from workers.algorithms.orpo import OrpoLoss
from workers.algorithms.own_functions import OwnPairLoss, OwnPolicyLoss, OwnSftLoss
from workers.algorithms.policy_gradient import PolicyGradientLoss
from workers.algorithms.ppo import ValueLoss
from workers.algorithms.reward_model import RewardModelLoss
from workers.algorithms.sft import SftLoss
from workers.algorithms.simpo import SimpoLoss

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
_OWN_LOSSES: dict[str, type[Objective]] = {"sft": OwnSftLoss, "dpo": OwnPairLoss}


def make_objective(
    spec: Algorithm, version: int = 0, max_new_tokens: int = 1, *, scalar_head: bool = False
) -> Objective:
    kind = LOSSES[spec.name]
    if scalar_head and not spec.trains_scalar_head:
        kind = ValueLoss
    elif "loss" in spec.files():
        kind = _OWN_LOSSES.get(spec.name, OwnPolicyLoss)
    return kind(spec, version, max_new_tokens)
