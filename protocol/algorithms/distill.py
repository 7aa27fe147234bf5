"""Distillation, which is offline on a dataset and online on the student's own samples."""

from typing import Literal

from pydantic import Field

from protocol.algorithms.base import Algorithm, RowKind
from protocol.spec import Text


class DistillSpec(Algorithm):
    name: Literal["distill"] = "distill"
    teacher: Text
    """A Hub id or a folder, with the student's tokenizer. The `reference` section lays it out."""
    source: Literal["dataset", "student"] = "dataset"
    """Whose completions are trained on."""
    group_size: int = Field(1, ge=1, le=4096)
    """The student's samples per prompt."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """KL(teacher, student), KL(student, teacher), or the generalised Jensen-Shannon divergence."""
    beta: float = Field(0.5, gt=0, lt=1)
    """The teacher's share of the mixture in `jsd`."""
    temperature: float = Field(1.0, ge=0.01, le=100)
    """Both sides' logits are divided by it for the divergence."""
    soft_weight: float = Field(1.0, gt=0)
    """Weight of the divergence."""
    hard_weight: float = Field(0.0, ge=0)
    """Weight of the completion's negative log-likelihood."""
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
