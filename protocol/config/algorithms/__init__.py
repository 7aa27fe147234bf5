"""The `algorithm` section of a job, tagged by `name`."""

from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field

from paceline.protocol.config.algorithms.distill import DistillSpec
from paceline.protocol.config.algorithms.offline import (
    CpoSpec,
    DpoSpec,
    KtoSpec,
    OrpoSpec,
    RewardModelSpec,
    SftSpec,
    SimpoSpec,
)
from paceline.protocol.config.algorithms.online import (
    CispoSpec,
    DapoSpec,
    DrGrpoSpec,
    GrpoSpec,
    GspoSpec,
    PpoSpec,
    ReinforcePlusPlusSpec,
    RlooSpec,
)
from paceline.protocol.errors import suggestion

_Online = GrpoSpec | DrGrpoSpec | DapoSpec | GspoSpec | CispoSpec | RlooSpec | ReinforcePlusPlusSpec | PpoSpec
_Offline = SftSpec | DpoSpec | SimpoSpec | CpoSpec | OrpoSpec | KtoSpec | RewardModelSpec
_Any = _Online | _Offline | DistillSpec
ALGORITHMS = {kind.model_fields["name"].default: kind for kind in get_args(_Any)}


def _by_name(given: Any) -> Any:
    """pydantic's own choice would need the name, and would put it into every message's key."""
    if isinstance(given, str):
        given = {"name": given}
    if not isinstance(given, dict):
        return given if isinstance(given, _Any) else GrpoSpec.model_validate(given)
    name = given.get("name", "grpo")
    if not isinstance(name, str) or name not in ALGORITHMS:
        raise ValueError(f"unknown algorithm {name!r:.80}; {suggestion(str(name), ALGORITHMS)}")
    for key in given:
        owners = [other for other, kind in ALGORITHMS.items() if key in kind.model_fields]
        if owners and name not in owners:
            hint = ""
            if key == "beta" and "kl_coef" in ALGORITHMS[name].model_fields:  # TRL calls it `beta`.
                hint = "; the weight of the KL term is 'kl_coef'"
            elif key == "epochs":
                hint = "; passes over the rows are data.epochs"
            raise ValueError(f"'{key}' is no setting of {name}, but of {', '.join(owners)}{hint}")
    return ALGORITHMS[name].model_validate(given)


AlgorithmSpec = Annotated[_Any, Field(discriminator="name"), BeforeValidator(_by_name)]
