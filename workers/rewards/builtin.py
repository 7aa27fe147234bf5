"""The rewards that a job can name without a file."""

import re
from collections.abc import Callable
from fractions import Fraction

_MAX_DIGITS = 200
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_JOINER = "\N{INVISIBLE PLUS}"  # between the parts of a mixed number
_MIXED_NUMBER = re.compile(r"(?<=\d) ?(?=\\[dt]?frac\{\d+\}\{\d+\})")
# A minus counts only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])-\$?)?(?:(?P<whole>\d+){_JOINER})?(?P<top>{_DECIMAL})"
    rf"(?:[eE](?P<power>[-+]?\d+))?(?:/(?P<bottom>{_DECIMAL}))?"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_SPELLINGS = {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "{,}": ",", ",\\!": ",", "\\$": "$"}
_HASHES, _BOX = "####", "\\boxed{"


def final_number(text: str) -> Fraction | None:
    """The number after the last `####` or in the last `\\boxed{}`; without either, the last number."""
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    text = _LATEX_FRACTION.sub(r"\1/\2", _MIXED_NUMBER.sub(_JOINER, text))
    # The later mark wins: `####` also opens a Markdown heading, above the answer.
    if text.rfind(_HASHES) > text.rfind(_BOX):
        match = _NUMBER.search(text.rpartition(_HASHES)[2])
    elif _BOX in text:
        match = _NUMBER.search(_up_to_closing_brace(text.rpartition(_BOX)[2]))
    else:
        match = next(reversed(list(_NUMBER.finditer(text))), None)
    if match is None or len(match[0]) > _MAX_DIGITS or abs(power := int(match["power"] or 0)) > _MAX_DIGITS:
        return None
    top, bottom = (Fraction(part.replace(",", "")) for part in (match["top"], match["bottom"] or "1"))
    if not bottom:
        return None
    size = int(match["whole"] or 0) + top * Fraction(10) ** power / bottom
    return -size if match["minus"] else size


def numeric(completion: str, answer: str) -> float:
    number = final_number(completion)
    return float(number is not None and number == final_number(answer))


def exact(completion: str, answer: str) -> float:
    return float(completion.strip() == answer.strip() != "")


def _up_to_closing_brace(text: str) -> str:
    depth = 0
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth < 0:
            return text[: brace.start()]
    return ""  # The box was cut off, and its number may have been too.


BUILTIN_REWARDS: dict[str, Callable[..., float]] = {"numeric": numeric, "exact": exact}
