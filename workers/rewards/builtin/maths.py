"""The `math` reward reads and compares answers through math-verify."""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from paceline.workers.rewards.builtin.latex import as_latex, is_bare_expression, with_delimiters
from paceline.workers.rewards.builtin.marks import BOX, conclusion, last_mark, marked_answer, tagged_answer

_ANSWER_LINE = re.compile(r"\banswer[* ]*:[*\s]*([^\n]+)", re.IGNORECASE)  # as DAPO's prompts ask
_TEXT_STYLE = re.compile(r"\\(?:text[a-z]*|mbox|mathrm|mathbf)\{([^{}]*)\}")
_LETTERS = re.compile(r"[^\W\d_]+(?:[ ,']+[^\W\d_]+)*")
_CONJUNCTION = re.compile(r"\b(?:and|or)\b")
_PRODUCT = re.compile(
    r"[a-zA-Z]|(?!(?i:no|on)$)(?:[a-z]{2}|[A-Z]{2})"  # x, ma, IR
    r"|[b-df-hj-np-tv-z]+|[abcxyz]+|[uvw]+|[ijk]+|[a-z]+[A-Z][a-zA-Z]*"  # mgh, abc, nRT
)
_SEQUENCE = re.compile(r"[IVXLC]{2,}|[HT]{2,}|[TF]{2,}")  # Roman numerals, coin tosses and truth values
# Each of these has a second reading: 2e+1 as a sum with Euler's number, and 18 m² as a number with its unit.
_MAYBE_EULER = re.compile(r"(?<![\w.^])(\d+)e(?=[-+][1-9](?!\w|\.\d))")
_MAYBE_UNIT = re.compile(r"(?<=\d)(?: (?:[kcdm]?m|ft|in|s)⁻?[¹²³]| ?(?:[kc]?m|ft)/[sh]²?(?![\w^]))")
_SMALL_DECIMAL = re.compile(r"-?\d+e-\d")  # As a whole answer, it has no second reading.
_STEP_SECONDS = 5


class Expression(NamedTuple):
    readings: list[Any]  # math-verify's
    phrases: tuple[str, ...] = ()  # of an answer that is all letters
    is_set: bool = False  # Phrases with only commas between them may be a ranking.


def final_expression(text: str) -> Expression | None:
    """Returns the marked answer, or else the last expression in the text."""
    is_tagged, text = tagged_answer(text) is not None, conclusion(text)
    found = _read(text, is_tagged)
    variant = _MAYBE_UNIT.sub("", text)
    if not _SMALL_DECIMAL.fullmatch((marked_answer(text) or text).strip(" $.\n")):
        variant = _MAYBE_EULER.sub(r"\1\\cdot e", variant)
    if found and variant != text and (other := _read(variant, is_tagged)):
        return found._replace(readings=found.readings + other.readings)
    return found


def _read(text: str, is_tagged: bool) -> Expression | None:
    text = as_latex(text)
    if (marked := marked_answer(text)) is not None and not marked.strip():
        return None
    if last_mark(text) == BOX:
        from latex2sympy2_extended.math_normalization import extract_boxed_content

        return _expression(text, extract_boxed_content(text, "last"))  # Neighbouring boxes are one set.
    if lines := _ANSWER_LINE.findall(marked or text):  # One before the last #### does not count.
        text = lines[-1]
    elif marked is not None:
        text = marked.strip().partition("\n")[0]
    if not (text := text.strip().strip("*").removesuffix(".").strip("* ")):
        return None
    if is_bare_expression(text):  # Outside delimiters, math-verify would read `x + 1` as 1.
        return _expression(f"{BOX}{text}}}", text)
    is_set_apart = is_tagged or lines or marked
    return _expression(with_delimiters(text), text.strip("$") if is_set_apart else "")


@functools.lru_cache(maxsize=1024)
def expected_expression(answer: str) -> Expression | None:
    """An answer may be words alone."""
    if (found := final_expression(answer)) or not answer.strip() or last_mark(answer):
        return found
    return final_expression(f"{BOX}{answer}}}")


def are_equal(given: Expression, expected: Expression) -> bool:
    from math_verify import verify

    from paceline.workers.rewards.builtin.tolerance import relative_tolerance

    words = (word for phrase in given.phrases + expected.phrases for word in phrase.split())
    if given.phrases and expected.phrases and not all(map(_is_product, words)):
        collect = set if given.is_set or expected.is_set else list  # As products, `Amy` would equal `May`.
        return collect(_folded(given.phrases)) == collect(_folded(expected.phrases))
    with relative_tolerance():
        return any(
            _attempt(verify, right, reading, timeout_seconds=_alarm_seconds(_STEP_SECONDS))
            for right in expected.readings
            for reading in given.readings
        )


@functools.cache
def warm_up() -> None:
    """Imports sympy and builds the grammar, which would otherwise count against a sample's time."""
    from math_verify import parse, verify

    seconds = _alarm_seconds(600)
    verify(*(parse(text, parsing_timeout=seconds) for text in ("$x+1$", "$1$")), timeout_seconds=seconds)


def _expression(latex: str, content: str) -> Expression | None:
    content = _TEXT_STYLE.sub(r"\1", content).replace("\\ ", " ").strip(" .\n")
    parts = _CONJUNCTION.sub(",", content).split(",") if _LETTERS.fullmatch(content) else []
    readings, phrases = _parsed(latex), tuple(filter(None, map(str.strip, parts)))
    is_set = bool(_CONJUNCTION.search(content)) or latex.count(BOX) > 1
    return Expression(readings, phrases, is_set) if readings or phrases else None


def _is_product(word: str) -> bool:
    return bool(_PRODUCT.fullmatch(word)) and not _SEQUENCE.fullmatch(word)


def _folded(phrases: tuple[str, ...]) -> list[str]:
    return [phrase.casefold().replace(" ", "") for phrase in phrases]


def _parsed(text: str) -> list[Any]:
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    warm_up()
    targets = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
    return _attempt(parse, text, targets, parsing_timeout=_alarm_seconds(_STEP_SECONDS)) or []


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
