"""Rows and settings that work, but with which a model would not see what its user meant it to."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from paceline.protocol.config.job import JobSpec
from paceline.services.data.media.markers import marked_kinds, media_columns, source_of
from paceline.services.data.media.processor import MultimodalProcessor
from paceline.services.data.readers.columns import get_column
from paceline.services.data.rows.store import Placed
from paceline.services.data.rows.turns import as_turns

_FILE_NAME = re.compile(r"^data:|\.(png|jpe?g|webp|gif|bmp|tiff?|avif|mp4|mov|mkv|webm|avi)$", re.IGNORECASE)


def multimodal_warnings(
    job: JobSpec, rows: Sequence[Placed], multimodal: MultimodalProcessor | None
) -> Iterator[str]:
    """`rows` may be a sample, so each warning names the first row that it is about."""
    with_media = [(where, row) for where, row in rows if media_columns(row.columns or {})]
    if multimodal is None:
        for where in _first(at for at, row in with_media if _is_file([*media_columns(row.columns).values()])):
            yield f"the model reads only text, and will not see the files of rows such as {where}"
        return
    plain = [(where, row) for where, row in rows if not media_columns(row.columns or {})]
    for where in _first(at for at, row in plain if "image" in marked_kinds([as_turns(row.prompt)])):
        yield (
            f"rows such as {where} have <image> in their text and no file, so the model reads it as text; "
            "name the files' column with columns: {images: NAME} in the job's data"
        )
    if with_media and not job.data.chat:
        yield from _template_warnings(with_media, plain)
    if any(each.has_one_time_position for each in multimodal.met):
        yield "at over 2 frames a second, this model gives all of a video's frames one position in time"
    enlarged = [each for each in multimodal.met if each.is_split_needlessly]
    if enlarged and not job.vision.max_pixels:
        tiles, pixels = max((each.tiles, each.pixel_bytes // (3 * each.tiles)) for each in enlarged)
        yield (
            f"the model's processor enlarges images that would fit one tile to as many as {tiles}, and each "
            f"tile takes as long; vision.max_pixels: {pixels} gives every image one"
        )
    trains_vision_encoder = job.vision.train_tower or (job.vision.train_tower is None and not job.lora)
    if trains_vision_encoder and job.optimizer.weight_decay and not multimodal.met:
        yield (
            "no row has an image or a video, so weight decay only shrinks the vision encoder; "
            "set vision.train_tower: false"
        )


def _template_warnings(with_media: Sequence[Placed], plain: Sequence[Placed]) -> Iterator[str]:
    for where in _first(
        at for at, row in plain if isinstance(row.prompt, str) and not getattr(row, "chat", False)
    ):
        yield (
            f"rows with images go through the chat template, and plain text such as {where} does not; "
            "set data.chat: true to treat both alike"
        )
    texts = ((where, row) for where, row in with_media if isinstance(row.prompt, str))
    for where in _first(at for at, row in texts if get_column(row.columns, "system", at)):
        yield f"the column 'system' is left out of rows such as {where}; set data.chat: true"


def _first(places: Iterator[str]) -> Iterator[str]:
    return islice(places, 1)


def _is_file(value: Any) -> bool:
    if isinstance(value := source_of(value), list):
        return any(map(_is_file, value))
    return isinstance(value, bytes) or (isinstance(value, str) and bool(_FILE_NAME.search(value)))
