"""This maps each built-in reward's name to its function, which takes one sample's fields by name."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from paceline.protocol.config.rewards import (
    BySourceOptions,
    ChoiceOptions,
    LengthOptions,
    RegexOptions,
    RewardSpec,
)
from paceline.protocol.errors import BadInput
from paceline.workers.rewards.builtin import maths
from paceline.workers.rewards.builtin.choices import chosen_letter
from paceline.workers.rewards.builtin.marks import answer_part
from paceline.workers.rewards.builtin.numbers import final_number
from paceline.workers.rewards.calls import UNPARSED, Context

# The values of `data_source` that verl's scripts write.
_SOURCES = {
    "openai/gsm8k": "numeric",
    "lighteval/MATH": "math",
    "DigitalLearningGmbH/MATH-lighteval": "math",
    "HuggingFaceH4/MATH-500": "math",
    "math": "math",
    "math_dapo": "math",
    "math_dapo_reasoning": "math",
}
_AIME = re.compile(r"aime|[^/]+/(?i:aime)(?![a-zA-Z])")


@dataclass(frozen=True)
class Match:
    """Gives 1 where the completion and the row have the same answer."""

    sought: str  # for messages
    read: Callable[[str], Any]  # None where there is none
    read_answer: Callable[[str], Any]
    are_equal: Callable[[Any, Any], bool] = operator.eq
    pattern: re.Pattern[str] | None = None  # Its last match, or that one's group, is what is read.

    def __call__(self, completion: str, answer: str, _answer_part: str | None = None) -> float:
        text = answer_part(completion) if _answer_part is None else _answer_part
        if (given := self.read(self._sought_in(text, completion))) is None:
            return UNPARSED
        expected = self.expected(answer)
        return float(expected is not None and self.are_equal(given, expected))

    def expected(self, answer: str) -> Any:
        return self.read_answer(answer_part(answer))

    def _sought_in(self, text: str, completion: str) -> str:
        if self.pattern is None or not text.strip():
            return text
        if found := self.pattern.findall(text):
            return found[-1]
        # A pattern may span the reasoning too, but its group must lie after that.
        start, group = completion.rfind(text), self.pattern.groups
        late = [each[group] for each in self.pattern.finditer(completion) if each.start(group) >= start >= 0]
        return late[-1] if late else ""


def _stripped(text: str) -> str | None:
    return text.strip() or None


def _choice(options: ChoiceOptions) -> Match:
    read = partial(chosen_letter, letters=options.letters)
    return Match("letter of a choice", read, read)


numeric = Match("number", final_number, final_number)
exact = Match("text", _stripped, _stripped)
math = Match("mathematical expression", maths.final_expression, maths.expected_expression, maths.are_equal)
choice = _choice(ChoiceOptions())
MATCHES = {"numeric": numeric, "exact": exact, "math": math, "choice": choice}


class BySource:
    def __init__(self, options: BySourceOptions) -> None:
        self._sources: dict[str, str] = {**_SOURCES, **options.sources}

    def __call__(self, completion: str, answer: str, data_source: Any, _answer_part: str) -> float:
        match = self.match_for(data_source)
        assert match, "BySourceFunction calls users' functions itself"
        return match(completion, answer, _answer_part)

    def match_for(self, source: Any) -> Match | None:
        """Returns None where a user's function scores the source."""
        source = str(source)
        if name := self._sources.get(source, _AIME.match(source) and "math"):
            return MATCHES.get(name)
        raise BadInput(
            f"'by_source' knows no data_source {source!r:.80}; name its reward in the option 'sources' "
            f"(known: {', '.join(self._sources)}, aime*)"
        )


def builtin_reward(spec: RewardSpec, context: Context) -> Callable[..., Any]:
    options = spec.builtin_options()
    if spec.name in ("math", "by_source") or getattr(options, "compare", None) == "math":
        maths.warm_up()
    match spec.name:
        case "choice":
            return _choice(options)
        case "regex":
            return _regex(options)
        case "length":
            return _length(options, context.max_new_tokens)
        case "by_source":
            return BySource(options)
        case "judge":
            from paceline.workers.rewards.builtin.judge import Judge  # httpx is slow to import.

            return Judge(options, context.seconds)
    return MATCHES[spec.name]


def _regex(options: RegexOptions) -> Callable[..., float]:
    pattern = re.compile(options.pattern)

    def is_found(completion: str) -> float:
        return float(pattern.search(completion) is not None)

    return replace(MATCHES[options.compare], pattern=pattern) if options.compare else is_found


def _length(options: LengthOptions, max_new_tokens: int | None) -> Callable[..., float]:
    free, most = options.free_tokens, options.max_tokens or max_new_tokens
    if most is None:
        raise BadInput("reward 'length' needs the option 'max_tokens' outside a job")
    if max_new_tokens and free >= max_new_tokens:
        raise BadInput(
            f"reward 'length' would always be 0: free_tokens: {free} is not below "
            f"rollout.max_new_tokens: {max_new_tokens}"
        )

    def penalty(completion_ids: list[int]) -> float:
        return max(-1.0, min(0.0, (free - len(completion_ids)) / (most - free)))

    return penalty
