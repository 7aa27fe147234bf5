"""The rewards that a job can name without a file."""

import re
from collections.abc import Callable
from fractions import Fraction

_MAX_DIGITS = 200
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus counts only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)])-\$?)?(?P<top>{_DECIMAL})(?:/(?P<bottom>\d+))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")


def final_number(text: str) -> Fraction | None:
    """The number after the last `####` or in the last `\\boxed{}`; without either, the last number."""
    text = _LATEX_FRACTION.sub(
        r"\1/\2", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\$", "$")
    )
    if "####" in text:
        match = _NUMBER.search(text.rpartition("####")[2])
    elif "\\boxed{" in text:
        match = _NUMBER.search(_up_to_closing_brace(text.rpartition("\\boxed{")[2]))
    else:
        match = next(reversed(list(_NUMBER.finditer(text))), None)
    if match is None or len(match[0]) > _MAX_DIGITS or not (bottom := int(match["bottom"] or 1)):
        return None
    return Fraction(match["top"].replace(",", "")) / bottom * (-1 if match["minus"] else 1)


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
