"""The marks that set a final answer apart from the working."""

import re

HASHES, BOX = "####", "\\boxed{"
# Words after the hashes, and more text below.
_HEADING = re.compile(r"####(?=[* ]*(?:\d+[.)] )?[* ]*[a-zA-Z]{3}[^\n]{0,200}\n\s*\S)")


def conclusion(text: str) -> str:
    """Without reasoning that something follows, and without the marks of Markdown headings."""
    reply = text.rpartition("</think>")[2]
    return _HEADING.sub("", reply if reply.strip() else text)


def last_mark(text: str) -> str | None:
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
