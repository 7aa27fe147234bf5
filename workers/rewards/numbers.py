"""Reading the final number of a text."""

import re
from fractions import Fraction

from workers.rewards.marks import conclusion, marked_answer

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
_SPELLINGS |= {"{- ": "{-"}
_THIN_SPACE = re.compile(r"(?<=\d)\\,(?=\d{3})")
_BARE_FRACTION = re.compile(r"(\\[dt]?frac) ?(\d)(\d)")


def final_number(text: str) -> Fraction | None:
    """The number after the last `####` or in the last `\\boxed{}`; without either, the last number."""
    text = conclusion(text)
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    text = _BARE_FRACTION.sub(r"\1{\2}{\3}", _THIN_SPACE.sub(",", text))
    text = _LATEX_FRACTION.sub(r"\1/\2", _MIXED_NUMBER.sub(_JOINER, text))
    if (marked := marked_answer(text)) is not None:
        match = _NUMBER.search(marked)
    else:
        match = next(reversed(list(_NUMBER.finditer(text))), None)
    if match is None or len(match[0]) > _MAX_DIGITS or abs(power := int(match["power"] or 0)) > _MAX_DIGITS:
        return None
    top, bottom = (Fraction(part.replace(",", "")) for part in (match["top"], match["bottom"] or "1"))
    if not bottom:
        return None
    size = int(match["whole"] or 0) + top * Fraction(10) ** power / bottom
    return -size if match["minus"] else size
