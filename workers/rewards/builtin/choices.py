"""The `choice` reward reads the letter that a text chooses."""

import re

from paceline.workers.rewards.builtin.marks import marked_answer, tagged_answer, without_headings

_DECORATION = re.compile(r"\\(?:text|math)[a-z]*|\\[()\[\]]|[*_$`{}]")
_ANNOUNCEMENT = re.compile(r"\b(?:answer|choice|option)(?:\s+(?:is|would be)\b\s*:?|\s*:)", re.IGNORECASE)
_LEADING = re.compile(
    r"\s*(?:(?i:option|choice)\s+)?[(\[]?([A-Za-z])(?![\w'\N{RIGHT SINGLE QUOTATION MARK}])"
)
_SECOND_LETTER = re.compile(r"[)\]]?\s*(?:[,/&]|or\b|and\b)\s*(?:or\s+|and\s+)?[(\[]?(?!I [a-z])[A-Z]\b")
_STANDS_ALONE = re.compile(r"[ \t\r]*(?:$|\n|[).:\]](?!\w))")
_LIST_ITEM = re.compile(r"^\s*\(?([A-Z])[).:]", re.MULTILINE)


def chosen_letter(text: str, letters: str) -> str | None:
    """Prefers the marked or last announced letter, then one that opens the text, then the only one in
    brackets.
    """
    if (tagged := tagged_answer(text := without_headings(text))) is not None:
        text = f"answer: {tagged}"
    if (marked := marked_answer(text)) is not None and (letter := _leading(_plain(marked), letters)):
        return letter
    text = _plain(text)
    for announcement in reversed(list(_ANNOUNCEMENT.finditer(text))):
        if _LEADING.match(rest := text[announcement.end() :][:200]):
            return _leading(rest, letters)
    bracketed = set(re.findall(r"(?<!\w)\(([A-Z])\)", text)) & set(letters)
    if len(bracketed | (set(_LIST_ITEM.findall(text)) & set(letters))) > 1:
        return None  # It repeats the choices.
    opening = _LEADING.match(text)
    if opening and _STANDS_ALONE.match(text, opening.end()):
        return _leading(text, letters)
    return next(iter(bracketed), None)


def _plain(text: str) -> str:
    return _DECORATION.sub("", text)


def _leading(text: str, letters: str) -> str | None:
    match = _LEADING.match(text)
    if match is None or _SECOND_LETTER.match(text, match.end()):
        return None
    letter, rest = match[1], text[match.end() :]
    may_be_word = letter.islower() or (
        letter in "AI" and re.match(r" (?!because|since|as\b|is\b)[a-z]", rest)
    )
    if may_be_word and not _STANDS_ALONE.match(rest):
        return None
    return letter.upper() if letter.upper() in letters else None
