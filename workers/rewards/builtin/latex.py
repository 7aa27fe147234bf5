"""Notation that math-verify would misread is rewritten as LaTeX."""

import re
import unicodedata
from decimal import Decimal
from itertools import groupby

_GREEK = "alpha beta gamma delta epsilon theta lambda mu nu pi rho sigma tau phi psi omega"
_SYMBOLS = {
    **{
        f"GREEK SMALL LETTER {name.upper().replace('LAMBDA', 'LAMDA')}": rf"\{name}"
        for name in _GREEK.split()
    },
    "MINUS SIGN": "-",
    "EN DASH": "-",
    "MULTIPLICATION SIGN": r"\times",
    "DIVISION SIGN": r"\div",
    "MIDDLE DOT": r"\cdot",
    "DOT OPERATOR": r"\cdot",
    "PLUS-MINUS SIGN": r"\pm",
    "LESS-THAN OR EQUAL TO": r"\le",
    "GREATER-THAN OR EQUAL TO": r"\ge",
    "NOT EQUAL TO": r"\ne",
    "INFINITY": r"\infty",
    "UNION": r"\cup",
    "INTERSECTION": r"\cap",
    "ELEMENT OF": r"\in",
    "EMPTY SET": r"\emptyset",
    "DEGREE SIGN": r"^\circ",
    "IDEOGRAPHIC FULL STOP": ".",
}
_COMMANDS = {unicodedata.lookup(name): command for name, command in _SYMBOLS.items()}
_SYMBOL = re.compile(rf"([{''.join(_COMMANDS)}])(?=(\w)?)")
_SUPERSCRIPT = re.compile("[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹ⁿ]+")
_SUBSCRIPT = re.compile("[₀-₉ₐ-ₜᵢⱼ]+")
_NUMBER_SET = re.compile(r"[\u2102\u2115\u211a\u211d\u2124]")  # double-struck C, N, Q, R and Z
_TEMPERATURE_SCALE = re.compile(r"(?<=°) ?[CF](?![a-zA-Z])")
_ORDINAL = re.compile(r"(?<=\d)\^\{(?:st|nd|rd|th|\\[a-z]+\{ ?(?:st|nd|rd|th)\})\}")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_ROOTS = {"√": r"\sqrt", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]"}
_ROOT = re.compile(r"([√∛∜]) ?(?:\(((?:[^()]|\([^()]*\))*)\)|\{([^{}]*)\}|(\d+(?:\.\d+)?|\\pi|[^\W\d_]))")
# Scripts such as Chinese put no space between a word and a number, so their letters do not count.
ALPHANUMERIC = r"[^\W\u2e80-\U0010ffff]"
_SI_UNIT = r"[kcmnMG]?(?:mol|Hz|Pa|eV|[mgsJNWVKCL])\b"
_E_NOTATION = re.compile(
    rf"(?<!{ALPHANUMERIC}|[.^])(?:\d+(?:\.\d*)?|\.\d+)[eE][-+]?\d{{1,3}}"
    rf"(?:(?={_SI_UNIT})|(?!{ALPHANUMERIC}|\.\d))"
)
_UNSPACED_COLON = re.compile(r"(?<=[^\W\d_]):(?=-?\d)")
_UNSPACED_WORDS = re.compile(r"[\u3040-\u9fff]+")  # Chinese and Japanese
_DELIMITER = re.compile(r"(?<!\\)\$|\\[(\[]")
_COMMAND = re.compile(r"\\(?:text[a-z]*|mbox|mathrm|begin|end)\{[^{}]*\}|\\[a-zA-Z]+|\b(?:sin|cos|tan|log)\b")
_WORD_BESIDE_ANOTHER = re.compile(r"[a-zA-Z]{2}[,.]?\s+-?\w|\d\s+[a-zA-Z]{3}|[a-zA-Z]{3}:|\bis\b")
_WORD = re.compile(r"[^\W\d_]/?[^\W\d_]|\n")  # or a unit, such as m/s


def as_latex(text: str) -> str:
    """Unicode mathematics becomes commands, and `7e3` becomes `7000.0`, as LaTeX's `e` is Euler's number."""
    text = _SUPERSCRIPT.sub(lambda power: f"^{{{power[0]}}}", text)
    text = _SUBSCRIPT.sub(lambda index: f"_{{{index[0]}}}", text)
    text = _NUMBER_SET.sub(lambda letter: rf"\mathbb{{{letter[0]}}}", text)
    text = _VULGAR_FRACTION.sub(_fraction, text)
    text = unicodedata.normalize("NFKC", text)  # It makes superscript and full-width characters plain.
    text = _ROOT.sub(lambda root: f"{_ROOTS[root[1]]}{{{root[2] or root[3] or root[4]}}}", text)
    text = _SYMBOL.sub(_command, _TEMPERATURE_SCALE.sub("", _ORDINAL.sub("", text)))
    return _E_NOTATION.sub(_decimal, text)


def is_bare_expression(text: str) -> bool:
    if _UNSPACED_WORDS.search(text) and re.search(r"\d", text):
        return False
    return not _DELIMITER.search(text) and not _WORD_BESIDE_ANOTHER.search(_COMMAND.sub("", text))


def with_delimiters(prose: str) -> str:
    """Puts dollar signs around bare LaTeX, of which math-verify would read only the first number."""
    if _DELIMITER.search(prose):
        return prose
    prose = _UNSPACED_WORDS.sub(r" \g<0> ", _UNSPACED_COLON.sub(": ", prose))
    parts = []
    for is_word, pieces in groupby(prose.replace("\n", " \n ").split(" "), _is_word):
        run = " ".join(pieces)
        expression = run.strip(".,:;* ")
        has_latex = not is_word and re.search(r"\\[a-zA-Z%]|\^\{", expression)
        parts.append(run.replace(expression, f"${expression}$") if has_latex else run)
    return " ".join(parts)


def _is_word(piece: str) -> bool:
    return bool(_WORD.search(_COMMAND.sub("", piece)))


def _fraction(match: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKC", match[0]).split("\N{FRACTION SLASH}")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _command(match: re.Match[str]) -> str:
    command = _COMMANDS[match[1]]
    return f"{command} " if match[2] and command[-1].isalpha() else command


def _decimal(match: re.Match[str]) -> str:
    digits = format(Decimal(match[0]), "f")
    return digits if "." in digits else f"{digits}.0"
