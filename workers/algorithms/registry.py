"""Each algorithm's loss, by name."""

from paceline.protocol.config.algorithms.base import Algorithm
from paceline.workers.algorithms.distill import DistillLoss
from paceline.workers.algorithms.objective import Objective
from paceline.workers.algorithms.offline.cpo import CpoLoss
from paceline.workers.algorithms.offline.dpo import DpoLoss
from paceline.workers.algorithms.offline.kto import KtoLoss
from paceline.workers.algorithms.offline.orpo import OrpoLoss
from paceline.workers.algorithms.offline.reward_model import RewardModelLoss
from paceline.workers.algorithms.offline.sft import SftLoss
from paceline.workers.algorithms.offline.simpo import SimpoLoss
from paceline.workers.algorithms.online.cispo import CispoLoss
from paceline.workers.algorithms.online.gspo import GspoLoss
from paceline.workers.algorithms.online.policy_gradient import PolicyGradientLoss
from paceline.workers.algorithms.online.ppo import ValueLoss
from paceline.workers.algorithms.own_functions import OwnPairLoss, OwnPolicyLoss, OwnSftLoss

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
