"""From a file's bytes to the pixels that a person would see: upright, in RGB, on white."""

import io
import warnings
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from protocol.errors import BadInput

MAX_PIXELS = 2**26  # of an image or a frame, as it is stored
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Others may start a program.
# Playlists are left out: they name further files and addresses.
_VIDEO_FORMATS = "mov,mp4,matroska,webm,avi,gif,apng,ogg,flv,mpeg,mpegts"


class Clip(NamedTuple):
    frames: np.ndarray  # [N, H, W, 3]
    indices: list[int]  # among all of the video's
    total: int
    fps: float  # of all its frames


def decode_image(content: bytes) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS)
        _check_size(*image.size)
        return _as_seen(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise BadInput(f"it has more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise BadInput(f"it is none of {', '.join(_IMAGE_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadInput(f"it is damaged: {error}") from None


def decode_video(content: bytes, fps: float, max_frames: int) -> Clip:
    import av

    try:
        with av.open(
            io.BytesIO(content), "r", container_options={"format_whitelist": _VIDEO_FORMATS}
        ) as file:
            if not file.streams.video:
                raise BadInput("it holds no video")
            stream = file.streams.video[0]
            _check_size(stream.width, stream.height)
            total, rate = sum(bool(packet.size) for packet in file.demux(stream)), stream.average_rate or fps
        indices = frame_indices(total, float(rate), fps, max_frames)
        with av.open(io.BytesIO(content), "r") as file:
            wanted, found = set(indices), dict[int, np.ndarray]()
            for index, frame in enumerate(file.decode(video=0)):
                if index in wanted or not found:
                    found[index] = np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90)
        # An edit list hides some packets, so the last frames may not exist.
        return Clip(np.stack([found.get(i, found[max(found)]) for i in indices]), indices, total, float(rate))
    except (av.FFmpegError, ValueError) as error:
        raise BadInput(f"it is damaged, or no video: {error}") from None


def frame_indices(total: int, rate: float, fps: float, max_frames: int) -> list[int]:
    """An even number, since models take frames in pairs."""
    count = max(2, min(round(total / rate * fps), total, max_frames) // 2 * 2)
    return np.linspace(0, total - 1, count).round().astype(int).tolist()


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadInput(f"it has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,}")


def _as_seen(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to white, not scale them.
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
