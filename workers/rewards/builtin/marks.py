"""Marks such as `####`, a box or answer tags set a final answer apart from the reasoning."""

import re

from paceline.protocol.reasoning import answer_start

HASHES, BOX = "####", "\\boxed{"
_OPENING_TAG, _CLOSING_TAG = "<answer>", "</answer>"
_OTHER_BOX = re.compile(r"\\boxed +\{|\\fbox *\{")
_HASHED_LINE = re.compile(r"#{4,}(?P<title>[^\n]*)(?=(?P<below>\n\s*\S)?)")
# One letter of a script without case, such as Chinese, may be a word. Latin and Greek ones may be variables.
_WORD = r"(?:(?<![\\a-zA-Z])[^\W\d_]{3}|(?![\x00-\u2e7f])[^\W\d_])"
_NUMBERING = r"\d[\d.]*(?:[.):\N{IDEOGRAPHIC COMMA}]| (?=[A-Z][a-z]))|[a-zA-Z]\)|\$[a-zA-Z]\$"
_TITLE = re.compile(rf"[^\w\\$]*(?:(?:(?:{_NUMBERING})[^\w\\$]*)?{_WORD}|[A-Z]\d+\W*\Z)")  # or a label: Q1
_OPENING_TITLE = re.compile(r"\W*\d+(?: [^\W\d_]+){2}")  # Further down, "5 apples each" is an answer.
_STATED_ANSWER = re.compile(r"\banswer(?: is|[* ]*:)[*\s]*\S*\d", re.IGNORECASE)
_PROSE = re.compile(rf"{_WORD}|\A\W*\Z")


def answer_part(reply: str) -> str:
    """Returns what follows the reasoning, and nothing where the reasoning never closed."""
    start = answer_start(reply)
    return "" if start is None else reply[start:]


def without_headings(text: str) -> str:
    """Markdown headings lose their hashes, which would pass for GSM8K's mark."""
    first_box, start = text.find(BOX), len(text) - len(text.lstrip())

    def unless_heading(line: re.Match[str]) -> str:
        title = line["title"][:200]
        follows_box = 0 <= first_box < line.start()
        is_title = _TITLE.match(title) or (line.start() == start and _OPENING_TITLE.match(title))
        heads_text = line["below"] and is_title and not _STATED_ANSWER.search(title)
        is_heading = heads_text or (follows_box and _PROSE.search(title))
        return line["title"] if is_heading else line[0]

    return _HASHED_LINE.sub(unless_heading, text)


def tagged_answer(text: str) -> str | None:
    """Returns what the last `<answer>` tags hold, or None if there are none or another mark follows them."""
    before, tag, rest = text.rpartition(_OPENING_TAG)
    inside, closing, after = rest.partition(_CLOSING_TAG)
    if not tag or last_mark(after if closing else inside):
        return None
    answer = inside.strip() if closing else ""  # If the tags were cut off, their answer may have been too.
    if not answer and last_mark(before):  # A marked answer outweighs a later mention of the tags.
        return None
    return answer


def conclusion(text: str) -> str:
    """Returns the part of an answer to search: what its tags hold, or else all of it."""
    text = without_headings(_OTHER_BOX.sub(lambda _: BOX, text))
    tagged = tagged_answer(text)
    return text if tagged is None else tagged


def last_mark(text: str) -> str | None:
    if text.rfind(HASHES) > text.rfind(BOX):
        return HASHES
    return BOX if BOX in text else None


def marked_answer(text: str) -> str | None:
    """Returns what follows the last `####` or lies in the last `\\boxed{}`, or None without either."""
    if (mark := last_mark(text)) is None:
        return None
    rest = text.rpartition(mark)[2]
    return rest if mark == HASHES else _up_to_closing_brace(rest)


def _up_to_closing_brace(text: str) -> str:
    depth = 0
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth < 0:
            return text[: brace.start()]
    return ""  # The box was cut off, and its answer may have been too.
