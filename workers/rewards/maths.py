"""Reading and comparing mathematical answers, through math-verify."""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

from workers.rewards.marks import BOX, conclusion, last_mark, marked_answer

_ANSWER_LINE = re.compile(r"\banswer[* ]*:[*\s]*([^\n]+)", re.IGNORECASE)  # as DAPO's prompts ask
_COMMAND = re.compile(r"\\(?:text[a-z]*|mbox|mathrm|begin|end)\{[^{}]*\}|\\[a-zA-Z]+|\b(?:sin|cos|tan|log)\b")
_PROSE = re.compile(
    r"(?<!\\)\$|\\[(\[]"  # delimiters
    r"|[a-zA-Z]{2}[,.]?\s+-?\w|\d\s+[a-zA-Z]{3}|[a-zA-Z]{3}:|\bis\b"  # a word beside a word or a number
)
_STEP_SECONDS = 5


def final_expression(text: str) -> list[Any] | None:
    """math-verify's readings of the marked answer, else of the last one in the text."""
    text = conclusion(text)
    if (marked := marked_answer(text)) is not None and not marked.strip():
        return None
    if last_mark(text) == BOX:
        return _parsed(text)  # It joins neighbouring boxes into one set.
    if lines := _ANSWER_LINE.findall(text):
        text = lines[-1]
    elif marked is not None:
        text = marked.strip().partition("\n")[0]
    if not (text := text.strip().strip("*").removesuffix(".").strip("* ")):
        return None
    # Outside delimiters, math-verify would read `x + 1` as 1, and `\sqrt{2}` not at all.
    return _parsed(text if _PROSE.search(_COMMAND.sub("", text)) else f"{BOX}{text}}}")


@functools.lru_cache(maxsize=1024)
def expected_expression(answer: str) -> list[Any] | None:
    """An answer may be words alone."""
    if (found := final_expression(answer)) or not answer.strip() or last_mark(answer):
        return found
    return _parsed(f"{BOX}{answer}}}")


def are_equal(given: list[Any], expected: list[Any]) -> bool:
    from math_verify import verify

    return any(
        _attempt(verify, right, reading, timeout_seconds=_alarm_seconds(_STEP_SECONDS))
        for right in expected
        for reading in given
    )


@functools.cache
def warm_up() -> None:
    """Imports sympy and builds the grammar, which would otherwise count against a sample's time."""
    from math_verify import parse, verify

    seconds = _alarm_seconds(600)
    verify(*(parse(text, parsing_timeout=seconds) for text in ("$x+1$", "$1$")), timeout_seconds=seconds)


def _parsed(text: str) -> list[Any] | None:
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    warm_up()
    targets = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
    return _attempt(parse, text, targets, parsing_timeout=_alarm_seconds(_STEP_SECONDS)) or None


def _attempt(step: Callable[..., Any], *arguments: Any, **limit: int | None) -> Any:
    """Left alone, math-verify reports running out of time as a wrong answer."""
    from math_verify.errors import TimeoutException

    try:
        return step(*arguments, raise_on_error=True, **limit)
    except TimeoutException:
        raise TimeoutError(f"math-verify gave up after {_STEP_SECONDS} s") from None
    except Exception:  # sympy raises all kinds over nonsense.
        return None


def _alarm_seconds(seconds: int) -> int | None:
    return seconds if threading.current_thread() is threading.main_thread() else None
