"""A user's custom loss or advantage takes, by name, whichever of the offered values it asks for."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paceline.protocol.batch import Tokens, TokenScores, filled
from paceline.protocol.config.algorithms.online import GroupSpec
from paceline.protocol.errors import BadInput, JobFailed, suggestion
from paceline.workers.algorithms.losses.base import Objective, SegmentReducer
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss, Surrogate, old_logprob
from paceline.workers.algorithms.losses.preference import DpoLoss, pair_sums
from paceline.workers.algorithms.losses.sft import SftLoss
from paceline.workers.engine.loss import Level
from paceline.workers.runtime.device import is_out_of_memory
from paceline.workers.runtime.plugins import describe_failure, load_function


class CustomFunction(NamedTuple):
    reference: str
    function: Callable[..., Any]
    parameters: dict[str, bool]  # whether each is required

    @property
    def name(self) -> str:
        return Path(self.reference).name

    def __call__(self, **offered: Any) -> Any:
        if missing := next((n for n, needed in self.parameters.items() if needed and n not in offered), None):
            hint = (
                "set algorithm.kl_coef" if missing == "reference_logprob" and "advantage" in offered else None
            )
            raise BadInput(
                f"{self.name} asks for '{missing}', which this job does not offer; "
                f"{hint or suggestion(missing, offered)}"
            )
        try:
            return self.function(**{name: offered[name] for name in self.parameters if name in offered})
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise  # It is no fault of the function, and smaller micro-batches may cure it.
            file = self.reference.rpartition(":")[0]
            raise JobFailed(f"{self.name} raised {describe_failure(error, file)}") from error

    def tensor_like(self, like: torch.Tensor, unit: str, **offered: Any) -> torch.Tensor:
        result = self(**offered)
        if not isinstance(result, torch.Tensor) or result.shape != like.shape:
            found = f"shape {list(result.shape)}" if isinstance(result, torch.Tensor) else f"{result!r:.60}"
            raise JobFailed(
                f"{self.name} must return a tensor with one loss per {unit}, unreduced, not {found}"
            )
        return result


@functools.cache
def load_custom(reference: str) -> CustomFunction:
    function = load_function(reference)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise BadInput(f"{reference} has no signature to read; wrap it in a Python function") from None
    if unnamed := [p for p in parameters if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]:
        raise BadInput(
            f"{reference} is given only what it asks for by name, so it cannot take '{unnamed[0]}'"
        )
    return CustomFunction(reference, function, {p.name: p.default is p.empty for p in parameters})


def custom_advantages(spec: GroupSpec, rewards: list[float], lengths: list[int]) -> list[float]:
    assert spec.advantage is not None
    function = load_custom(spec.advantage)
    result = function(rewards=torch.tensor(rewards, dtype=torch.float64), lengths=torch.tensor(lengths))
    try:
        advantages = torch.as_tensor(result, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        advantages = torch.empty(0)
    if advantages.shape != (len(rewards),) or not advantages.isfinite().all():
        raise JobFailed(
            f"{function.name} must return one finite number per reward; "
            f"for {rewards!r:.80} it gave {result!r:.80}"
        )
    return advantages.tolist()


class _CustomTokenLoss(Objective):
    @property
    def function(self) -> CustomFunction:
        return load_custom(self.spec.loss)

    @property
    def level(self) -> Level:
        return "sequence" if "sample_sum" in self.function.parameters else super().level

    @property
    def trains_entropy(self) -> bool:
        return "entropy" in self.function.parameters or super().trains_entropy

    def _losses(self, scores: TokenScores, samples: torch.Tensor, **more: torch.Tensor) -> torch.Tensor:
        # It gets copies, so that a function which works in place changes nothing that others read.
        offered = {"logprob": scores.logprob, "entropy": scores.entropy} | more
        copies = {name: values.clone() for name, values in offered.items()}
        by_sample = SegmentReducer(samples)

        def sample_sum(values: torch.Tensor) -> torch.Tensor:
            # A sum of booleans would stay a boolean.
            return by_sample.sum(values.long() if values.dtype == torch.bool else values)

        losses = self.function.tensor_like(samples, "token", **copies, sample_sum=sample_sum)
        # A function may return constants for tokens without signal, and the head still needs a gradient.
        return losses if losses.requires_grad else losses + 0 * scores.logprob


class CustomPolicyLoss(_CustomTokenLoss, PolicyGradientLoss):
    """It replaces the clipped objective. Importance weights, KL, entropy and aggregation still apply."""

    @property
    def needs_advantage(self) -> bool:
        return False

    def surrogate(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Surrogate:
        more = {
            "old_logprob": old_logprob(scores, tokens),
            "sampler_logprob": tokens.sampler_logprob,
            "advantage": filled(tokens.advantage),
        }
        if self.spec.kl_coef:
            more["reference_logprob"] = filled(tokens.reference_logprob)
        return Surrogate(self._losses(scores, samples, **more), None)


class CustomSftLoss(_CustomTokenLoss, SftLoss):
    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        return self._losses(scores, samples)


@dataclass(frozen=True)
class CustomPairLoss(DpoLoss):
    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        per_token = {
            "logprob": scores.logprob,
            "reference_logprob": filled(tokens.reference_logprob),
            "length": torch.ones_like(scores.logprob),
        }
        offered = {
            f"{side}_{name}": total
            for name, values in per_token.items()
            for side, total in pair_sums(values, samples)._asdict().items()
        }
        return load_custom(self.spec.loss).tensor_like(samples, "pair", **offered, beta=self.spec.beta)
