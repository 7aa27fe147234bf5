"""Algorithms that train on the completions in a dataset. No rollout engine starts."""

from typing import Annotated, ClassVar, Literal, get_args

from pydantic import Field, field_validator

from paceline.protocol.config.algorithms.base import Algorithm, ReferenceEvery, RowKind, Weight
from paceline.protocol.config.functions import OwnFunction
from paceline.protocol.config.spec import Text
from paceline.protocol.errors import suggestion

Beta = Annotated[float, Field(gt=0)]
MarginLoss = Literal["sigmoid", "hinge", "ipo"]


class SftSpec(Algorithm):
    name: Literal["sft"] = "sft"
    aggregation: Literal["token", "sequence"] = "token"
    """The mean over an update's tokens, or the mean of its samples' means."""
    loss: OwnFunction | None = None
    """Your own `file.py:function` in place of the negative log-likelihood."""

    @property
    def row_kind(self) -> RowKind:
        return "completion"


class PairSpec(Algorithm):
    @property
    def row_kind(self) -> RowKind:
        return "pair"

    @property
    def samples_per_prompt(self) -> int:
        return 2


class PreferenceSpec(PairSpec):
    beta: Beta = 0.1
    """The scale of the implicit rewards."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of pairs that is taken to be labelled the wrong way round."""
    sft_weight: Weight = 0.0
    """Weight of the chosen answers' negative log-likelihood per token."""


class DpoSpec(PreferenceSpec):
    name: Literal["dpo"] = "dpo"
    loss: Text = "sigmoid"
    """`sigmoid`, `hinge`, `ipo`, or your own `file.py:function`."""
    reference_every: ReferenceEvery = None

    @property
    def needs_reference(self) -> bool:
        return True

    @field_validator("loss")
    @classmethod
    def _check_loss(cls, name: str) -> str:
        if name not in get_args(MarginLoss) and not name.rpartition(":")[0]:
            hint = suggestion(name, get_args(MarginLoss))
            raise ValueError(f"unknown loss {name!r:.80} (your own is named file.py:function); {hint}")
        return name

    def check_effects(self, *, has_stale_tokens: bool) -> None:
        if self.loss != "sigmoid":
            self._refuse_idle("on any loss but sigmoid", "label_smoothing")


class SimpoSpec(PreferenceSpec):
    name: Literal["simpo"] = "simpo"
    beta: Beta = 2.0
    margin: Weight = 0.5
    """By how much the chosen answer's reward should lead."""


class CpoSpec(PreferenceSpec):
    name: Literal["cpo"] = "cpo"
    sft_weight: Weight = 1.0


class OrpoSpec(PairSpec):
    name: Literal["orpo"] = "orpo"
    beta: Beta = 0.1
    """Weight of the odds-ratio term."""
    sft_weight: Weight = 1.0
    """Weight of the chosen answers' negative log-likelihood per token."""


class RewardModelSpec(PairSpec):
    name: Literal["reward_model"] = "reward_model"
    center_coef: Weight = 0.0
    """Weight of the squared sum of a pair's scores, which keeps them around 0."""

    trains_scalar_head: ClassVar[bool] = True


class KtoSpec(Algorithm):
    name: Literal["kto"] = "kto"
    beta: Beta = 0.1
    """The scale of the implicit rewards."""
    desirable_weight: Weight = 1.0
    """Weight of rows whose label is true."""
    undesirable_weight: Weight = 1.0
    """Weight of rows whose label is false."""
    reference_every: ReferenceEvery = None

    @property
    def row_kind(self) -> RowKind:
        return "labelled"

    def check_effects(self, *, has_stale_tokens: bool) -> None:
        if not (self.desirable_weight or self.undesirable_weight):
            raise ValueError("algorithm.desirable_weight and undesirable_weight cannot both be 0")

    @property
    def needs_reference(self) -> bool:
        return True
