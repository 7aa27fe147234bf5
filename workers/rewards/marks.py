"""The marks that set a final answer apart from the working."""

import re

HASHES, BOX = "####", "\\boxed{"


def last_mark(text: str) -> str | None:
    """The later one wins: `####` also opens a Markdown heading, above the answer."""
    if text.rfind(HASHES) > text.rfind(BOX):
        return HASHES
    return BOX if BOX in text else None


def marked_answer(text: str) -> str | None:
    """What follows the last `####` or lies in the last `\\boxed{}`. None without either."""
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
