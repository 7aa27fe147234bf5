"""The `reward` and `scoring` sections of a job."""

from typing import Any

from pydantic import Field, model_validator

from protocol.spec import Spec, Text


class RewardSpec(Spec):
    name: Text
    """A built-in reward, `file.py:function`, or a reward model's folder or Hub id, which has a slash."""
    weight: float = 1.0
    """Its share of the summed reward."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @property
    def is_model(self) -> bool:
        _, slash, last = self.name.rpartition("/")
        return bool(slash) and ":" not in last and not last.endswith(".py")


class ScoringSpec(Spec):
    max_failure_share: float = Field(0.5, gt=0, le=1)
    """The job stops when scoring fails for this share of the latest samples."""
