"""How a job evaluates, and by which figure its checkpoints are ranked."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from paceline.protocol.config.spec import Spec, Text

LOWER_IS_BETTER = ("loss", "nll", "divergence")
_HIGHER_IS_BETTER = r"reward_mean|accuracy|reward_margin|pass@\d+|rewards/.+"


def _check_figure(name: str) -> str:
    if name not in LOWER_IS_BETTER and not re.fullmatch(_HIGHER_IS_BETTER, name):
        raise ValueError(
            f"{name!r:.80} is no held-out figure; use reward_mean, rewards/NAME, accuracy, pass@K, "
            "reward_margin, loss, nll or divergence"
        )
    return "accuracy" if name == "pass@1" else name


Figure = Annotated[Text, AfterValidator(_check_figure)]


class EvalSpec(Spec):
    every: int = Field(20, ge=1)
    """Steps between evaluations on `data.eval`. One also runs before the first step and after the last."""
    prompts: int | None = Field(None, ge=1)
    """Use only this many held-out rows: equally many from the top of each source, as far as it has rows."""
    samples: int = Field(1, ge=1, le=1024)
    """Completions per row. They give pass@k for this number and each power of 2 below it."""
    temperature: float | None = Field(None, ge=0, le=2)
    """0 is greedy. Unset, one sample is greedy, and several are drawn at `rollout.temperature`."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Unset, `rollout.top_p`. Below 1, vLLM evaluates without burst decoding, which is slower."""
    max_new_tokens: int | None = Field(None, ge=1)
    """Unset, `rollout.max_new_tokens`."""
    by: Text | None = None
    """Also report each value of this column, such as `extra_info.level`. Unset, each source is reported."""
    right: Text | None = None
    """The reward that decides correctness, by its logged name, such as `compute_score/acc`. Unset, the
    first."""
    threshold: float = 1.0
    """The lowest value of that reward that counts as correct."""

    @property
    def is_greedy(self) -> bool:
        return self.samples == 1 if self.temperature is None else self.temperature == 0

    @property
    def ks(self) -> list[int]:
        """Lists the k of each pass@k."""
        return sorted({self.samples, *(2**power for power in range(self.samples.bit_length()))})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.temperature and self.temperature < 0.01:
            raise ValueError("temperature must be 0, which is greedy, or at least 0.01")
        if self.is_greedy and self.samples > 1:
            raise ValueError("at temperature 0 all samples of a row are the same; take one, or raise it")
        if self.is_greedy and (self.top_p or 1) < 1:
            raise ValueError("top_p has no effect on a greedy sample; set temperature or samples too")
        return self
