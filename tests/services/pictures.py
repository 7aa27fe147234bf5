"""Files of images and video, as people save them."""

import base64
import io

import av
import numpy as np
from PIL import Image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_uri(image):
    return f"data:image/png;base64,{base64.b64encode(saved(image)).decode()}"


def shade(level, size=(64, 64)):
    return Image.new("RGB", size, (level,) * 3)


def movie(frames=20, rate=10):
    """Frame n has the grey level 10 n."""
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate, width=64, height=32)
        for number in range(frames):
            pixels = np.full((32, 64, 3), 10 * number, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
