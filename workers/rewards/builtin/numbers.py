"""The `numeric` reward reads the final number of a text."""

import re
from fractions import Fraction

from paceline.workers.rewards.builtin.latex import ALPHANUMERIC, as_latex
from paceline.workers.rewards.builtin.marks import BOX, conclusion, last_mark, marked_answer

_MAX_DIGITS = 200
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_JOINER = "\N{INVISIBLE PLUS}"  # between the parts of a mixed number
_MIXED_NUMBER = re.compile(r"(?<=\d) ?(?=\\[dt]?frac\{\d+\}\{\d+\})")
# A minus counts only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
    rf"(?P<minus>(?<!{ALPHANUMERIC}|\))-\$?)?(?:(?P<whole>\d+){_JOINER})?(?P<top>{_DECIMAL})"
    rf"(?:[eE](?P<power>[-+]?\d+))?(?:/(?P<bottom>{_DECIMAL}))?"
)
_LATEX_FRACTION = re.compile(rf"\\[dt]?frac\{{(-?(?:{_DECIMAL}))\}}\{{({_DECIMAL})\}}")
_SPELLINGS = {"{,}": ",", ",\\!": ",", "\\$": "$", "{- ": "{-"}
_THIN_SPACE = re.compile(r"(?<=\d)\\,(?=\d{3})")
_BARE_FRACTION = re.compile(r"(\\[dt]?frac) ?(\d)(\d)")
_POWER_OF_TEN = re.compile(r"(?<=\d) ?(?:\\times|\\cdot|[x*]) ?10\^(?:\{([-+]?\d+)\}|([-+]?\d+))")
# Some scripts belong to no number, such as the 2 of m^2 and of CO_2.
_POWER_OF_UNIT = re.compile(r"(?:(?<=[a-zA-Z])|(?<=\D\}))[_^](?:\{-?\d\}|\d)")
# With these before or after it, a number is only a part of an expression.
_OPEN_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*"
_OPERATOR_BEFORE = re.compile(
    rf"(?:\\sqrt(?:\[\d\])?|\^|\d_)\{{?\Z|\\[dt]?frac(?:{_OPEN_GROUP}\}})?{_OPEN_GROUP}\Z"
)
_OPERATOR_AFTER = re.compile(r" ?(?:\\pi|\\sqrt|\\[dt]?frac|(?:(?:\\right)?\))?\^(?!\{?\\circ)|_[{\d])")
_ALTERNATIVE_AFTER = re.compile(r"(?:\\[a-z]+\{|\\?\s)+or(?:\}|\\?\s)+[-$]*\d")
_FACTORIAL_OR_LIST_AFTER = re.compile(r"!|,[\\ ]*-?\d")  # Outside a box, these are punctuation.
_ARITHMETIC = r" ?(?:[-+*]|\\times|\\cdot|\\div|\\pm) ?"
# Other single letters are more often units, as in 3m.
_VARIABLE = r"(?:[abcnxyz]|\\(?:alpha|beta|gamma|theta|lambda|phi|omega))(?![a-zA-Z]|\.[a-z])"
_FUNCTION = r"\\(?:sin|cos|tan|log|ln|exp)(?![a-zA-Z])"
_ALGEBRA_AFTER = re.compile(
    rf"[a-zA-Z]?{_ARITHMETIC}(?:[\d\\(]|{_VARIABLE})|\(?{_VARIABLE}|\(\d| ?{_FUNCTION}"
)
_ALGEBRA_BEFORE = re.compile(rf"(?:(?<![a-zA-Z]){_VARIABLE}{_ARITHMETIC}|{_FUNCTION}[ ({{]*)\Z")


def final_number(text: str) -> Fraction | None:
    """Returns the number after the last `####` or in the last `\\boxed{}`, or else the last number."""
    text = _POWER_OF_UNIT.sub("", as_latex(conclusion(text)))
    text = _POWER_OF_TEN.sub(r"e\1\2", text)
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    text = _BARE_FRACTION.sub(r"\1{\2}{\3}", _THIN_SPACE.sub(",", text))
    text = _LATEX_FRACTION.sub(r"\1/\2", _MIXED_NUMBER.sub(_JOINER, text))
    if (marked := marked_answer(text)) is not None:
        first_line = marked.strip().partition("\n")[0]
        match = _NUMBER.search(first_line.rpartition("=")[2]) or _NUMBER.search(marked)
        if match is None:
            return None
        before, rest = match.string[: match.start()][-80:], match.string[match.end() :]
        if _ALGEBRA_BEFORE.search(before) or _ALGEBRA_AFTER.match(rest) or _ALTERNATIVE_AFTER.match(rest):
            return None
        if last_mark(text) == BOX and _FACTORIAL_OR_LIST_AFTER.match(rest):
            return None
    else:
        match = next(reversed(list(_NUMBER.finditer(text))), None)
    if match is None or _is_operand(match):
        return None
    if len(match[0]) > _MAX_DIGITS or abs(power := int(match["power"] or 0)) > _MAX_DIGITS:
        return None
    top, bottom = (Fraction(part.replace(",", "")) for part in (match["top"], match["bottom"] or "1"))
    if not bottom:
        return None
    size = int(match["whole"] or 0) + top * Fraction(10) ** power / bottom
    return -size if match["minus"] else size


def _is_operand(number: re.Match[str]) -> bool:
    text, (start, end) = number.string, number.span()
    return bool(_OPERATOR_BEFORE.search(text[:start][-80:]) or _OPERATOR_AFTER.match(text, end))
