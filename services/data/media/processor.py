"""Wraps the VLM's own processor, which makes an image's patches and its placeholder tokens.

This is the only place where placeholders are expanded. Rollout and training get the same ids and pixels.
"""

import hashlib
import io
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image

from paceline.protocol.config.data import VisionSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Media
from paceline.protocol.visuals import Kind, Thumbnail, Visual
from paceline.services.data.media.decoding import Clip, decode_image, decode_video, frame_indices
from paceline.services.data.media.files import describe, file_bytes
from paceline.workers.hf.vision.architectures import OTHER_POSITIONS, VlmArchitecture

_RAW = {"do_rescale": False, "do_normalize": False}
_THUMBNAIL_SIDE = 320
_USUAL_TILES = 4  # to a side. An export's processor may have been saved with fewer.


class Expansion(NamedTuple):
    """Holds the tokens that replace a file's one placeholder."""

    kind: Kind
    ids: np.ndarray
    features: int  # the placeholders among those
    has_one_time_position: bool  # a video whose frames all take one position in time
    tiles: int  # or steps in time
    pixel_bytes: int
    is_split_needlessly: bool  # an image that one tile could hold, and that is enlarged to fill several


class MultimodalProcessor:
    def __init__(
        self, folder: Path, architecture: VlmArchitecture, spec: VisionSpec, *, feeds_vllm: bool = False
    ) -> None:
        from transformers import AutoProcessor

        try:
            self.processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            images = self.processor.image_processor
        except Exception as error:  # transformers raises many unrelated kinds.
            raise BadInput(f"cannot read the model's processor: {error}") from None
        self.architecture, self._spec, self._feeds_vllm = architecture, spec, feeds_vllm
        self._by_size: dict[tuple, Expansion] = {}
        self._by_file: dict[int, Expansion] = {}  # by hash, so that no row's bytes are kept
        self._digests: dict[int, str] = {}  # likewise
        self._lock = threading.Lock()  # Threads decode side by side, but a tokenizer serves one at a time.
        if spec.max_pixels and not architecture.is_tiled:
            images.size = _bounds(images.size, spec.max_pixels)
        elif spec.max_pixels:
            tile = images.max_image_size["longest_edge"]
            most = max(_USUAL_TILES, images.size["longest_edge"] // tile)
            tiles = min(math.isqrt(spec.max_pixels) // tile, most)
            images.size, images.do_image_splitting = {"longest_edge": tile * max(1, tiles)}, tiles > 1

    @property
    def met(self) -> list[Expansion]:
        """There is one for each size among the files that were read so far."""
        return list(self._by_size.values())

    def expansions(self, media: Sequence[Media], where: str) -> list[Expansion]:
        """A file that is new to it is decoded, and so checked."""
        for item in media:
            if hash(item) not in self._by_file:
                with _naming(item, where):
                    self._by_file[hash(item)] = self._expansion(item)
        return [self._by_file[hash(item)] for item in media]

    def digest(self, item: Media) -> str:
        """It is of the file's contents when `expansions` first read them."""
        return self._digests[hash(item)]

    def visuals(self, media: Sequence[Media], where: str) -> list[Visual]:
        found = []
        for item in media:
            with _naming(item, where):
                visual, ids = self._process(decoded := self._decode(item, lambda _: None), item)
                if (planned := self._by_file.get(hash(item))) and not np.array_equal(ids, planned.ids):
                    raise BadInput("it has changed in size since the job began")
                found.append(replace(visual, thumbnail=_thumbnail(decoded)))
        return found

    def _expansion(self, item: Media) -> Expansion:
        digest = xxhash.xxh3_128()
        decoded = self._decode(item, digest.update)
        self._digests[hash(item)] = digest.hexdigest()
        size = (
            (decoded.frames.shape, *decoded[2:], self._rate(item))
            if isinstance(decoded, Clip)
            else decoded.size
        )
        if size not in self._by_size:
            visual, ids = self._process(decoded, item)
            has_one_time_position = (
                visual.kind == "video" and visual.grid[0] > 1 and not self.architecture.time_step(visual)
            )
            tiles, side = visual.grid[0], visual.pixels.shape[-1]
            is_split_needlessly = isinstance(decoded, Image.Image) and tiles > 1 and max(decoded.size) <= side
            self._by_size[size] = Expansion(
                item.kind,
                ids,
                visual.tokens,
                has_one_time_position,
                tiles,
                visual.pixels.nbytes,
                is_split_needlessly,
            )
        return self._by_size[size]

    def _rate(self, item: Media) -> float:
        """Returns how many frames to take from each second of a video."""
        return item.fps if item.is_frames and item.fps else self._spec.fps

    def _decode(self, item: Media, on_read: Callable[[bytes], None]) -> Image.Image | Clip:
        spec = self._spec

        def content(source: str | bytes) -> bytes:
            read = file_bytes(source, item.folder, allow_remote=spec.allow_remote)
            on_read(read)
            return read

        if item.kind not in self.architecture.placeholders:
            raise BadInput(f"a '{self.architecture.config.model_type}' model takes no {item.kind}")
        if item.kind == "image":
            return decode_image(content(item.sources[0]))
        if self._feeds_vllm and self.architecture.vllm_misplaces_video:
            raise BadInput(f"{OTHER_POSITIONS}; set rollout.engine: transformers")
        if not item.is_frames:
            return decode_video(content(item.sources[0]), spec.fps, spec.max_frames)
        rate = self._rate(item)
        indices = frame_indices(len(item.sources), rate, rate, spec.max_frames)
        frames = []
        for index in indices:
            try:
                frames.append(decode_image(content(item.sources[index])))
            except BadInput as error:
                raise BadInput(f"frame {index + 1}, {describe(item.sources[index])}: {error}") from None
        if len({frame.size for frame in frames}) > 1:
            raise BadInput("its frames differ in size")
        return Clip(np.stack([np.asarray(frame) for frame in frames]), indices, len(item.sources), rate)

    def _process(self, decoded: Image.Image | Clip, item: Media) -> tuple[Visual, np.ndarray]:
        processor, is_video = self.processor, isinstance(decoded, Clip)
        part = processor.video_processor if is_video else processor.image_processor
        inputs: dict[str, Any] = {
            "text": [processor.image_token],
            "images": [decoded],
            "images_kwargs": dict(_RAW),
        }
        if isinstance(decoded, Clip):
            inputs = {
                "text": [processor.video_token],
                "videos": [decoded.frames],
                "videos_kwargs": self._video_options(decoded),
            }
        try:
            with self._lock:
                output = processor(**inputs, text_kwargs={"add_special_tokens": False})
        except ValueError as error:
            raise BadInput(f"the model's processor refuses it: {error}") from None
        ids = np.array(output["input_ids"][0], np.int32)
        pixels = np.asarray(output["pixel_values_videos" if is_video else "pixel_values"])
        if not self.architecture.is_tiled:
            time, height, width = output["video_grid_thw" if is_video else "image_grid_thw"][0].tolist()
            grid = time, height // part.merge_size, width // part.merge_size
        else:
            pixels, side = pixels[0], math.isqrt(processor.image_seq_len)
            grid = len(pixels), side, side
        pixels = np.ascontiguousarray(pixels.round().clip(0, 255), np.uint8)
        seconds = float(output.get("second_per_grid_ts", [0])[0])
        if seconds:  # A count of frames that was rounded up gives 0.95, which the model would cut to 0.
            seconds = max(seconds, part.temporal_patch_size / self._rate(item))
        visual = Visual(
            kind="video" if is_video else "image",
            # A still video has an image's pixels, and the same frames at another rate take other positions.
            key=hashlib.sha256(pixels.data).hexdigest() + str(grid) + (f" {seconds} s" if is_video else ""),
            pixels=pixels,
            mean=tuple(part.image_mean),
            deviation=tuple(part.image_std),
            grid=grid,
            seconds=seconds,
        )
        return visual, ids

    def _video_options(self, clip: Clip) -> dict[str, Any]:
        metadata = {"total_num_frames": clip.total, "fps": clip.fps, "frames_indices": list(clip.indices)}
        options = _RAW | {"do_sample_frames": False, "video_metadata": [metadata]}
        # Unset, the first is guessed from the shape, and the second warns that its default will change.
        options["input_data_format"] = "channels_last"
        options["cap_pixels_per_frame"] = bool(self.processor.video_processor.cap_pixels_per_frame)
        if most := self._spec.max_pixels:  # Newer processors count a video's pixels over all its frames.
            most *= len(clip.frames) if self.architecture.splits_video else 1
            options["size"] = _bounds(self.processor.video_processor.size, most)
        return options


def _thumbnail(decoded: Image.Image | Clip) -> Thumbnail:
    """A video is shown by its first frame."""
    image = Image.fromarray(decoded.frames[0]) if isinstance(decoded, Clip) else decoded.copy()
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return Thumbnail(xxhash.xxh3_128_hexdigest(file.getvalue()), file.getvalue())


def _bounds(size: Any, most: int) -> dict[str, int]:
    """Qwen's processors keep their least and most pixels under these names."""
    return {"shortest_edge": min(size["shortest_edge"], most), "longest_edge": most}


@contextmanager
def _naming(item: Media, where: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        name = "that is given as frames" if item.is_frames else describe(item.sources[0])
        raise BadInput(f"{where}: cannot use the {item.kind} {name}: {error}") from None
