"""What the loop needs to know of any algorithm."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from paceline.protocol.config.spec import Spec

Aggregation = Literal["token", "sequence", "constant"]
Weight = Annotated[float, Field(ge=0)]
# What an offline algorithm reads from each row.
RowKind = Literal["completion", "pair", "labelled"]


ReferenceEvery = Annotated[
    int | None,
    Field(
        ge=1, description="Steps after which the reference takes the policy's weights. Unset, it never does."
    ),
]


class Algorithm(Spec):
    name: str
    """The algorithm."""

    trains_scalar_head: ClassVar[bool] = False

    @property
    def row_kind(self) -> RowKind | None:
        """This is None for an online algorithm, which reads prompts and generates the completions."""
        return None

    @property
    def is_online(self) -> bool:
        return self.row_kind is None

    @property
    def samples_per_prompt(self) -> int:
        return 1

    @property
    def needs_reference(self) -> bool:
        """The reference is the step-0 policy or, in distillation, the teacher."""
        return False

    @property
    def refills(self) -> int:
        """Dynamic sampling may add this many rollout batches to a step's first."""
        return 0

    @property
    def passes(self) -> tuple[int, int]:
        """Returns the epochs over a step's samples, and the optimizer updates in each."""
        return 1, 1

    @property
    def streams_moments(self) -> bool:
        """Whether offloaded moments stay on the host, and pass through the GPU during each update.

        That copies both ways at once, so two updates take about as long as one trip there and back.
        """
        return math.prod(self.passes) <= 2

    def for_batch(self, prompts_per_step: int) -> Self:
        """Fills in the defaults that depend on the batch size."""
        return self

    def files(self) -> dict[str, str]:
        """Returns the settings that name a user's `file.py:function`."""
        named = {key: getattr(self, key, None) for key in ("loss", "advantage")}
        return {key: name for key, name in named.items() if name and ":" in name}

    def check_effects(self, *, has_stale_tokens: bool) -> None:
        """Refuses a setting that would do nothing."""

    def _refuse_idle(self, reason: str, *keys: str) -> None:
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"algorithm.{key} has no effect {reason}")
