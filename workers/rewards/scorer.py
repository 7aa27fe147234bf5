"""Calling a job's reward functions on its samples."""

import asyncio
import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from protocol.errors import BadInput, suggestion
from protocol.job import RewardSpec
from protocol.messages import Reward, RewardRequest, Row
from workers.plugins import describe_failure, load_function
from workers.rewards.builtin import BUILTIN_REWARDS

_ABOUT_THE_SAMPLE = ("completion", "completion_ids", "truncated")


@dataclass(frozen=True)
class RewardFunction:
    """Takes, by name, whichever of the sample's fields and the row's columns its signature asks for."""

    name: str
    file: str
    weight: float
    function: Callable[..., Any]
    required: frozenset[str]
    accepted: frozenset[str] | None  # None: anything

    @classmethod
    def load(cls, spec: RewardSpec) -> Self:
        file, colon, name = spec.name.rpartition(":")
        if not colon and name not in BUILTIN_REWARDS:
            hint = suggestion(name, BUILTIN_REWARDS)
            raise BadInput(f"reward: unknown reward '{name}' (your own is named file.py:function); {hint}")
        function = load_function(spec.name) if colon else BUILTIN_REWARDS[name]
        parameters = _parameters(function, name)
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        takes_anything = any(p.kind == p.VAR_KEYWORD for p in parameters)
        if not any(p.name in _ABOUT_THE_SAMPLE for p in named):
            raise BadInput(
                f"reward '{name}' must have a parameter called 'completion', as in f(completion, answer)"
            )
        required = frozenset(p.name for p in named if p.default is p.empty)
        accepted = None if takes_anything else frozenset(p.name for p in named)
        return cls(name, file, spec.weight, function, required, accepted)

    def check_row(self, row: Row, where: str) -> None:
        offered = {*_row_fields(row), *_ABOUT_THE_SAMPLE}
        if missing := self.required - offered:
            raise BadInput(
                f"{where}: reward '{self.name}' needs '{min(missing)}', which this row lacks "
                f"(it offers: {', '.join(sorted(offered)):.300})"
            )

    def __call__(self, fields: dict[str, Any]) -> float | None:
        wanted = {k: v for k, v in fields.items() if self.accepted is None or k in self.accepted}
        value = self.function(**copy.deepcopy(wanted))  # What one call changes, the next must not see.
        if inspect.iscoroutine(value):
            value = _event_loop().run_until_complete(value)
        if value is None:
            return None
        if not hasattr(value, "__float__"):
            raise TypeError(f"it returned {value!r:.80}, not a number or None")
        return float(value)


class Scorer:
    def __init__(self, specs: Sequence[RewardSpec]) -> None:
        self.functions = [RewardFunction.load(spec) for spec in specs]
        names = [function.name for function in self.functions]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise BadInput(f"reward: two rewards are called '{repeated}'; each is logged under its name")

    def score(self, request: RewardRequest) -> list[Reward]:
        samples = zip(request.completions, request.completion_ids, request.truncated, strict=True)
        row = _row_fields(request.row)
        return [self._score(row | dict(zip(_ABOUT_THE_SAMPLE, sample, strict=True))) for sample in samples]

    def _score(self, fields: dict[str, Any]) -> Reward:
        """A reward that gives None does not apply to the sample. Any fault leaves it unscored."""
        parts: dict[str, float | None] = {}
        weighted, error = [], None
        for function in self.functions:
            try:
                value = function(fields)
            except (Exception, SystemExit) as failure:
                value = math.nan
                error = f"reward '{function.name}' raised {describe_failure(failure, function.file)}"
            parts[function.name] = _if_finite(value)
            if value is not None:
                weighted.append(function.weight * value)
        total = _if_finite(sum(weighted)) if weighted else None
        return Reward(total=total, parts=parts, error=error, abstains=not weighted)


def _parameters(function: Callable[..., Any], name: str) -> list[inspect.Parameter]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        raise BadInput(f"reward '{name}' has no signature to read; wrap it in a Python function") from None
    if any(p.kind == p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
        raise BadInput(f"reward '{name}' is called with named arguments; remove the / from its parameters")
    return parameters


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls: a client that a reward keeps between them is bound to the loop that it first met."""
    return asyncio.new_event_loop()


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _row_fields(row: Row) -> dict[str, Any]:
    return row.columns | {"prompt": row.prompt} | ({} if row.answer is None else {"answer": row.answer})
