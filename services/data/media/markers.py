"""Where a row's images and videos stand: in its text, in its turns' parts, then among its tokens.

Rows are kept in verl's form, with `<image>` and `<video>` in the text and the files in columns of their own.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Media
from paceline.protocol.visuals import Kind
from paceline.services.data.readers.columns import spellings
from paceline.services.data.readers.records import Turns
from paceline.services.data.readers.written_values import decoded

COLUMNS: dict[str, Kind] = {"images": "image", "image": "image", "videos": "video", "video": "video"}
MAX_PER_ROW = 64
_MARKER = re.compile("<(image|video)>")
_SOURCE_KEYS = ("bytes", "image", "video", "image_url", "video_url", "url", "path", "value")
_WRITTEN_LIST = re.compile(r"""\s*\[\s*["'{\]]""")  # in a table's cell


def media_keys(record: dict[str, Any]) -> dict[str, Kind]:
    """Finds the record's columns for files, in any letter case."""
    names = spellings(tuple(record))
    return {key: kind for name, kind in COLUMNS.items() for key in names.get(name, ())}


def media_columns(record: dict[str, Any]) -> dict[str, Any]:
    return {key: record[key] for key in media_keys(record) if record[key] not in (None, "", [])}


def folder_of_files(columns: dict[str, Any], where: str) -> str:
    """This is empty unless one of the files is named by a relative path."""

    def is_relative(value: Any) -> bool:
        if isinstance(value := source_of(value), list):
            return any(map(is_relative, value))
        return isinstance(value, str) and not re.match(r"/|[a-z]+:", value)

    return _folder(where) if any(map(is_relative, columns.values())) else ""


def as_marker(part: dict[str, Any], found: dict[str, list]) -> str | None:
    """Converts a content part, as TRL and OpenAI write them. A file that it names is added to `found`."""
    untyped = next((key for key in ("image", "video", "image_url", "video_url") if part.get(key)), "")
    if (kind := str(part.get("type") or untyped).removesuffix("_url")) not in ("image", "video"):
        return None
    named = found.setdefault(f"{kind}s", [])
    if any(part.get(key) for key in _SOURCE_KEYS):
        named.append(part)
    return f"<{kind}>" if part.get("type") else f"<{kind}>{part.get('text', '')}"


def without_files(turn: dict[str, Any], found: dict[str, list]) -> dict[str, Any]:
    """Converts a turn that lists its own images, as Ollama's do. They are added to `found`."""
    if not (images := turn.get("images")) or not isinstance(text := turn.get("content"), str):
        return turn
    images = images if isinstance(images, list) else [images]
    found.setdefault("images", []).extend(images)
    text = text if "<image>" in text else "<image>" * len(images) + text
    return {key: value for key, value in turn.items() if key != "images"} | {"content": text}


def marked_kinds(conversations: Iterable[Turns]) -> list[str]:
    return [kind for turns in conversations for turn in turns for kind in _MARKER.findall(turn["content"])]


def with_markers(
    turns: Turns, others: Turns, columns: dict[str, Any], where: str
) -> tuple[Turns, list[Media]]:
    """Returns the prompt and the media in their markers' order. Unmarked media open the first user turn."""
    folder, files = _folder(where), dict[str, list[Media]]()
    for key, kind in media_keys(columns).items():
        if kind in files:
            raise BadInput(f"{where}: give '{kind}' or '{kind}s', not both")
        if isinstance(value := columns[key], str) and _WRITTEN_LIST.match(value):
            value = decoded(value, f"{where}, column '{key}'")
        values = value if isinstance(value, list) and key.strip().lower() != "video" else [value]
        files[kind] = [_media(kind, each, folder, where) for each in values]
    if sum(map(len, files.values())) > MAX_PER_ROW:
        raise BadInput(f"{where}: a row may have {MAX_PER_ROW} images and videos")
    if files.keys().isdisjoint(marked_kinds([turns, others])):
        first = next((place for place, turn in enumerate(turns) if turn["role"] == "user"), 0)
        markers = "".join(f"<{kind}>" * len(own) for kind, own in files.items())
        turns = [
            *turns[:first],
            turns[first] | {"content": markers + turns[first]["content"]},
            *turns[first + 1 :],
        ]
    kinds = [kind for kind in marked_kinds([turns, others]) if kind in files]  # The other may be HTML's.
    for name, own in files.items():
        if (marked := kinds.count(name)) != (given := len(own)):
            raise BadInput(
                f"{where}: the text has {marked} of <{name}>, and the row gives {given} {name} files"
            )
    return turns, [files[kind].pop(0) for kind in kinds]


def as_parts(turns: Turns, kinds: Iterable[str] = ("image", "video")) -> Turns:
    """Splits turns into the parts that a VLM's chat template reads. Markers of other kinds stay text."""
    marker = re.compile(f"<({'|'.join(kinds)})>")

    def parts(text: str) -> list[dict[str, str]]:
        pieces = enumerate(marker.split(text))
        return [{"type": each} if odd % 2 else {"type": "text", "text": each} for odd, each in pieces if each]

    return [turn | {"content": parts(turn["content"]) or turn["content"]} for turn in turns]


def expanded(ids: np.ndarray, placeholders: Iterable[int], expansions: Iterator[np.ndarray]) -> np.ndarray:
    """A chat template writes one placeholder per file. Each is replaced by the next of `expansions`."""
    first, *pieces = np.split(ids, np.flatnonzero(np.isin(ids, list(placeholders))))
    return np.concatenate([first, *(part for piece in pieces for part in (next(expansions), piece[1:]))])


def _media(kind: Kind, value: Any, folder: str, where: str) -> Media:
    fps = value.get("fps") if isinstance(value, dict) else None
    if fps is not None and not (isinstance(fps, int | float) and 0 < fps <= 1000):
        raise BadInput(f"{where}: a video's 'fps' is a number above 0, not {fps!r:.40}")
    for key in ("video_start", "video_end"):  # qwen-vl-utils', which verl's rows may hold
        if isinstance(value, dict) and value.get(key):
            raise BadInput(f"{where}: a video is read whole, so '{key}' cannot be honoured; cut the file")
    value = source_of(value)
    is_frames = kind == "video" and isinstance(value, list)
    sources: Sequence[Any] = [source_of(each) for each in value] if is_frames else [value]
    if not sources or not all(source and isinstance(source, str | bytes) for source in sources):
        raise BadInput(f"{where}: an entry for {kind}s is a path, a URI or bytes, not {value!r:.60}")
    return Media(kind, tuple(sources), folder, is_frames, fps)


def source_of(value: Any) -> Any:
    while isinstance(value, dict) and (inner := next(filter(None, map(value.get, _SOURCE_KEYS)), None)):
        value = inner
    return value


def _folder(where: str) -> str:
    """Finds the folder of a place such as "train.jsonl, line 3". A saved dataset is a folder itself."""
    path = where.rpartition(", ")[0]
    return path if os.path.isdir(path) else os.path.dirname(path)  # noqa: PTH112, PTH120 - It may be no path.
