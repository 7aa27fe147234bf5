"""In a user's environment class, `reset` begins an episode, and `step` answers each turn."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any, Self

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.workers.runtime.plugins import load_function


@dataclass(frozen=True)
class EnvironmentClass:
    kind: type
    file: str
    required: frozenset[str]  # by `reset`
    accepted: frozenset[str] | None  # None: anything

    @classmethod
    def load(cls, reference: str) -> Self:
        kind, (file, _, name) = load_function(reference), reference.rpartition(":")
        if not isinstance(kind, type) or not all(callable(getattr(kind, m, None)) for m in ("reset", "step")):
            raise BadInput(f"rollout.environment: {name} must be a class with the methods 'reset' and 'step'")
        try:
            inspect.signature(kind).bind()
            inspect.signature(kind.step).bind("self", "action")  # type: ignore[attr-defined]
        except TypeError:
            raise BadInput(
                f"rollout.environment: {name}() takes no arguments, and its 'step' one: the model's text"
            ) from None
        _, *parameters = inspect.signature(kind.reset).parameters.values()  # type: ignore[attr-defined]
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        takes_anything = any(p.kind == p.VAR_KEYWORD for p in parameters)
        required = frozenset(p.name for p in named if p.default is p.empty)
        return cls(kind, file, required, None if takes_anything else frozenset(p.name for p in named))

    def arguments(self, row: Row, seed: int, where: str) -> dict[str, Any]:
        """Return the arguments for `reset`."""
        offered = {"seed": seed} | row.columns | {"prompt": row.prompt}
        offered |= {} if row.answer is None else {"answer": row.answer}
        if missing := self.required - offered.keys():
            raise BadInput(
                f"{where}: {self.kind.__name__}.reset needs '{min(missing)}', which this row lacks "
                f"(it offers: {', '.join(sorted(offered)):.300})"
            )
        return copy.deepcopy(
            {k: v for k, v in offered.items() if self.accepted is None or k in self.accepted}
        )


def checked_start(result: Any) -> str | None:
    if result is not None and not isinstance(result, str):
        raise TypeError(f"'reset' must return text or None, not {result!r:.80}")
    return result


def checked_step(result: Any) -> tuple[str, float, bool]:
    match result:
        case (observation, reward, is_over) if isinstance(observation, str) or (
            observation is None and is_over
        ):
            if hasattr(reward, "__float__"):
                return observation or "", float(reward), bool(is_over)
    raise TypeError(f"'step' must return (text, a reward, whether it is over), not {result!r:.80}")
