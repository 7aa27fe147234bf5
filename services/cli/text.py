"""Showing users' and models' text in a terminal as text: no markup, no escape sequences, no secrets."""

import unicodedata

from rich.text import Text

from paceline.protocol.redaction import redact

_JOINERS = "\u200c\u200d"  # Scripts and emoji need these two invisible characters.


def plain(text: str, style: str = "", *, limit: int | None = None, keep_lines: bool = False) -> Text:
    text = redact(text)
    if limit is not None and len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-limit // 2 :]}"

    def shown(character: str) -> str:
        is_invisible = unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        if not is_invisible or character in _JOINERS or (keep_lines and character == "\n"):
            return character
        return character.encode("unicode_escape").decode()

    return Text("".join(map(shown, text)), style=style)
