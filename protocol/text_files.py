"""Opening text as editors and Windows tools save it."""

import codecs
import gzip
from pathlib import Path
from typing import TextIO, cast

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """Open UTF-8, UTF-16 or UTF-32 with any line ends. Other encodings raise `UnicodeError` when read."""
    opener = gzip.open if is_gzip(path) else open
    with opener(path, "rb") as file:
        start = cast(bytes, file.read(4))
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and start[:2].count(0) == 1:  # UTF-16 without a mark
        encoding = "utf-16-be" if start[0] == 0 else "utf-16-le"
    return cast(TextIO, opener(path, "rt", encoding=encoding, errors=errors))


def is_gzip(path: Path) -> bool:
    """Browsers unpack a download and keep its name, so the content has a say."""
    if path.suffix.lower() != ".gz":
        return False
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"
