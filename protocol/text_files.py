"""Opening text as editors and Windows tools save it."""

import gzip
import io
import json
from pathlib import Path


def open_text(path: Path) -> io.TextIOWrapper:
    return as_text(path.open("rb"))


def as_text(file: io.BufferedReader | gzip.GzipFile) -> io.TextIOWrapper:
    """Decodes UTF-8, UTF-16 or UTF-32, with any line ends. Other encodings raise `UnicodeError` when read."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))
