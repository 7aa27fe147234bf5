"""Where a reply's reasoning ends and its answer begins."""

import re
from collections.abc import Callable

THINK, END_THINK = "<think>", "</think>"


def answer_start(
    text: str,
    opening: str = THINK,
    closing: str = END_THINK,
    *,
    is_open: bool = False,
    first_call: Callable[[str], int] = len,
) -> int | None:
    """Returns None if the reasoning never closes. It `is_open` if the prompt has opened it.

    A model may also write about `<think>`, so that tag counts only at the start of a line, and no tag counts
    within a tool call. `first_call` says where in a text the first call begins.
    """
    opens = re.compile(rf"^[ \t]*{THINK}" if opening == THINK else re.escape(opening), re.MULTILINE)
    start = 0
    while True:
        rest = text[start:]
        if not is_open:
            before_calls = rest[: first_call(rest)]
            opened = opens.search(before_calls)
            # Some models leave the opening tag out.
            is_implied = (
                start == 0 and opening == THINK and closing in before_calls[: opened and opened.start()]
            )
            if not (opened or is_implied):
                return start
            start += opened.end() if opened and not is_implied else 0
        if (end := text.find(closing, start)) < 0:
            return None
        start, is_open = end + len(closing), False
