"""From a file's bytes to the pixels that a person would see: upright, in RGB, on white."""

import io
import struct
import warnings
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from paceline.protocol.errors import BadInput

MAX_PIXELS = 2**26  # of an image or a frame, as it is stored
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Others may start a program.
# Playlists are left out: they name further files and addresses.
_VIDEO_FORMATS = "mov,mp4,matroska,webm,avi,gif,apng,ogg,flv,mpeg,mpegts,asf"
_WHOLE_FORMATS = ("mov,mp4,m4a,3gp,3g2,mj2", "matroska,webm", "avi")  # Others are streams, and end anywhere.
_ORIENTATIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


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
        if image.mode == "I" and image.format == "TIFF":
            raise BadInput("its grey levels are signed or of 32 bits, so nothing says which is white")
        return _rgb_on_white(_upright(image))
    except Image.DecompressionBombError:
        raise BadInput(f"it has more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise BadInput(f"it is none of {', '.join(_IMAGE_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:  # The last is AVIF's.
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
            if stream.codec_context is None:
                raise BadInput("FFmpeg has no decoder for its codec")
            width, height = stream.codec_context.width, stream.codec_context.height
            _check_size(width, height)
            width = round(width * (stream.sample_aspect_ratio or 1))  # Pixels need not be square.
            _check_size(width, height)
            stored, indices, total, rate = _select_frames(file, stream, fps, max_frames)
        with av.open(io.BytesIO(content), "r") as file:
            wanted, found = set(stored), dict[int, np.ndarray]()
            for index, frame in enumerate(file.decode(video=0)):
                if index in wanted or not found:
                    found[index] = _frame_pixels(frame, width, height)
        # Not every packet gives a frame, so the last ones may not exist.
        return Clip(np.stack([found.get(i, found[max(found)]) for i in stored]), indices, total, rate)
    except (av.FFmpegError, ValueError) as error:
        raise BadInput(f"it is damaged, or no video: {getattr(error, 'strerror', error)}") from None


def frame_indices(total: int, rate: float, fps: float, max_frames: int) -> list[int]:
    """The count is even, since models take frames in pairs."""
    count = max(2, min(round(total / rate * fps), total, max_frames) // 2 * 2)
    return np.linspace(0, total - 1, count).round().astype(int).tolist()


def _select_frames(
    file: Any, stream: Any, fps: float, max_frames: int
) -> tuple[list[int], list[int], int, float]:
    """Returns the stored frames to take, and the clip's `indices`, `total` and `fps`."""
    spans = _spans(file, stream)
    total, rate = len(spans), float(stream.average_rate or fps)
    if spans and all(start is not None for start, _ in spans):
        spans.sort(key=lambda span: span[0])
        starts = np.array([start - spans[0][0] for start, _ in spans]) * float(stream.time_base)
        # Screen recordings and GIFs hold a frame while nothing moves. They are read by a steady clock.
        if np.abs(starts * rate - np.arange(total)).max() > 1:
            seconds = starts[-1] + (float((spans[-1][1] or 0) * stream.time_base) or 1 / rate)
            total = max(1, round(seconds * (rate := max(rate, fps))))
            indices = frame_indices(total, rate, fps, max_frames)
            shown = np.searchsorted(starts, (np.array(indices) + 0.5) / rate) - 1
            return shown.tolist(), indices, total, rate
    indices = frame_indices(total, rate, fps, max_frames)
    return indices, indices, total, rate


def _spans(file: Any, stream: Any) -> list[tuple[Any, Any]]:
    """Returns each frame's start and duration, and refuses a truncated file, which FFmpeg would not."""
    spans, end, is_cut = [], 0.0, False
    for packet in file.demux():  # The sound may outlast the picture.
        if not packet.size:
            continue
        if packet.stream.index == stream.index and not packet.is_discard:
            spans.append((packet.pts, packet.duration))
        end = max(end, float(((packet.pts or 0) + (packet.duration or 0)) * packet.time_base))
        is_cut = packet.is_corrupt
    if "matroska" in file.format.name:  # It drops a partial packet, but its header has the length.
        slack = 1 + 1 / float(stream.average_rate or 1)
        is_cut = (file.duration or 0) / 1e6 > end + slack
    if is_cut and file.format.name in _WHOLE_FORMATS:
        raise BadInput(f"it is cut short after {end:.1f} seconds")
    return spans


def _frame_pixels(frame: Any, width: int, height: int) -> np.ndarray:
    """Frames are scaled to the stream's first size, as the resolution of a recorded call may change."""
    if frame.format.has_palette or any(part.is_alpha for part in frame.format.components):
        pixels = frame.to_ndarray(width=width, height=height, format="rgba")
        pixels = np.asarray(_rgb_on_white(Image.fromarray(pixels)))
    else:
        pixels = frame.to_ndarray(width=width, height=height, format="rgb24")
    pixels = np.rot90(pixels, frame.rotation // 90)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if a * d >= b * c:
        return pixels
    # It also mirrors, which its angle leaves out.
    return pixels[:, ::-1] if frame.rotation % 180 else pixels[::-1]


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadInput(f"it has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,}")


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the other tags back, and fails on any that is malformed."""
    image.load()  # This already turns a TIFF.
    try:
        with warnings.catch_warnings(action="ignore"):
            turn = _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # Viewers show such a picture as it is stored.
        return image
    return image if turn is None else image.transpose(turn)


def _in_bytes(image: Image.Image) -> Image.Image:
    """Pillow would clip deeper greys, not scale them."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise BadInput(f"its grey levels are not within 0 to {white:,}; save it with 8 or 16 bits")
    grey = (values * (256 / white)).clip(0, 255).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)


def _rgb_on_white(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_bytes(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
