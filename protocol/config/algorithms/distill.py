"""Distillation, which is offline on a dataset and online on the student's own samples."""

from typing import Literal

from pydantic import Field

from paceline.protocol.config.algorithms.base import Algorithm, RowKind
from paceline.protocol.config.spec import Text


class DistillSpec(Algorithm):
    name: Literal["distill"] = "distill"
    teacher: Text
    """A Hub id or a folder, of any size and architecture. The `reference` section sets its parallelism."""
    source: Literal["dataset", "student"] = "dataset"
    """Train on the rows' completions, as `sft` does, or on the student's own samples. A `reward` is then only
    measured, and stale samples get no importance weights."""
    group_size: int = Field(1, ge=1, le=4096)
    """The student's samples per prompt."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """Between teacher T and student S: `KL(T, S)`, `KL(S, T)`, or `beta KL(T, M) + (1 - beta) KL(S, M)`."""
    beta: float = Field(0.5, gt=0, lt=1)
    """The mixture M in `jsd` is `beta T + (1 - beta) S`."""
    temperature: float = Field(1.0, ge=0.01, le=100)
    """Divides both sides' logits for the divergence. The loss is not multiplied by its square."""
    soft_weight: float = Field(1.0, gt=0)
    """Weight of the divergence."""
    hard_weight: float = Field(0.0, ge=0)
    """Weight of the completion's negative log-likelihood, which is at `rollout.temperature`."""
    top_k: int | None = Field(None, ge=1, le=4096)
    """Compare the teacher's likeliest tokens, and all others as one. Unset, the whole vocabulary."""
    aggregation: Literal["token", "sequence"] = "token"
    """The mean over an update's tokens, or the mean of its samples' means."""

    @property
    def row_kind(self) -> RowKind | None:
        return "completion" if self.source == "dataset" else None

    @property
    def samples_per_prompt(self) -> int:
        return self.group_size

    @property
    def needs_reference(self) -> bool:
        return True

    def check_effects(self, *, has_stale_tokens: bool) -> None:
        if self.source == "dataset":
            self._refuse_idle("until algorithm.source is student", "group_size")
        if self.divergence != "jsd":
            self._refuse_idle("on any divergence but jsd", "beta")
