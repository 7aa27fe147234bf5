import base64
import functools
import http.server
import io
import struct
import threading
from fractions import Fraction
from urllib.parse import quote

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from paceline.protocol.errors import BadInput
from paceline.services.data.media import decoding, files
from paceline.services.data.media.decoding import decode_image, decode_video
from paceline.services.data.media.files import file_bytes
from tests.services.pictures import data_uri, movie, saved, shade
from tests.tiny_vision import picture


def test_a_photo_is_turned_as_its_exif_says():
    upright, exif = picture(0, 8, 4), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = saved(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert np.array_equal(decode_image(stored), upright)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_every_orientation_is_applied_once(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        content = saved(picture(0, 8, 4), kind, exif=exif)
        assert np.array_equal(decode_image(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


def test_malformed_exif_does_not_spoil_a_picture():
    turned, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    assert decode_image(saved(shade(9, (8, 4)), "JPEG", exif=exif)).size == (4, 8)
    assert decode_image(saved(shade(9, (8, 4)), exif=b"Exif\0\0garbage!")).size == (8, 4)


def test_deep_greys_are_scaled_or_refused_but_never_black():
    assert decode_image(saved(Image.new("F", (4, 4), 0.5), "TIFF")).getpixel((1, 1)) == (128,) * 3
    assert decode_image(saved(Image.new("I;16", (4, 4), 90 * 256), "PPM")).getpixel((1, 1)) == (90,) * 3
    assert decode_image(saved(Image.new("I;16", (4, 4), 0), transparency=0)).getpixel((1, 1)) == (255,) * 3
    for mode in ("F", "I"):
        with pytest.raises(BadInput, match="its grey levels"):
            decode_image(saved(Image.new(mode, (4, 4), 200), "TIFF"))


def with_clear_palette():
    image = Image.new("P", (4, 4), 0)
    image.putpalette([200, 0, 0])
    return saved(image, transparency=0)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(Image.new("L", (4, 4), 90)), (90, 90, 90)),
        (saved(Image.new("I;16", (4, 4), 90 * 256)), (90, 90, 90)),
        (saved(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (saved(Image.new("RGB", (4, 4), (200, 0, 0)).quantize(2), "GIF"), (200, 0, 0)),
        (with_clear_palette(), (255, 255, 255)),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("LA", (4, 4), (0, 128))), (127, 127, 127)),
        (saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF"), (255, 0, 0)),
    ],
    ids=["grey", "16 bits", "1 bit", "palette", "clear palette", "clear", "half clear", "CMYK"],
)
def test_every_mode_reads_as_a_person_sees_it(content, colour):
    assert decode_image(content).getpixel((1, 1)) == colour


def test_a_video_gives_evenly_spread_frames_within_the_budget():
    for fps, most, indices in ((2, 32, [0, 6, 13, 19]), (10, 3, [0, 19]), (0.1, 32, [0, 19])):
        clip = decode_video(movie(), fps, most)
        assert (clip.indices, clip.total, clip.fps) == (indices, 20, 10)
        assert clip.frames.mean((1, 2, 3)) == pytest.approx(10 * np.array(indices), abs=4)


def recording(tenths, container="mp4", codec="mpeg4", pixel_shape=1):
    """Frame n has the grey level 10 n, and begins at its place in `tenths` of a second."""
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, 10, width=64, height=32)
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_shape)
        for number, start in enumerate(tenths):
            frame = av.VideoFrame.from_image(shade(10 * number, (64, 32)))
            frame.pts, frame.time_base = start, Fraction(1, 10)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_frame_that_is_held_is_seen_for_as_long(container):
    clip = decode_video(recording([*range(10), 49], container), 2, 32)
    assert clip.total / clip.fps == pytest.approx(5, abs=0.3)
    assert clip.frames.mean((1, 2, 3))[2:-1] == pytest.approx([90] * 7, abs=4)


def test_a_video_is_seen_as_a_player_shows_it():
    assert decode_video(recording(range(4), pixel_shape=2), 2, 8).frames.shape == (2, 32, 128, 3)
    assert decode_video(recording(range(20), "asf", "wmv2"), 2, 8).indices == [0, 6, 13, 19]
    first, *later = (Image.new("RGBA", (8, 8), (0, 0, 0, alpha)) for alpha in (0, 128))
    clip = decode_video(saved(first, save_all=True, append_images=later, duration=100), 2, 8)
    assert clip.frames.mean((1, 2, 3)).tolist() == [255, 127]


def test_names_and_base64_may_be_spelt_as_other_systems_do(tmp_path):
    (tmp_path / "set").mkdir()
    (path := tmp_path / "set/\u00e9.png").write_bytes(content := saved(picture(0)))
    names = [" set/\u00e9.png ", "set\\\u00e9.png", "set/e\u0301.png", f"file:{path}"]
    bodies = [base64.urlsafe_b64encode(content).decode(), quote(base64.b64encode(content), safe="")]
    for source in (*names, *(f"data:image/png;BASE64,{body}" for body in bodies)):
        assert file_bytes(source, str(tmp_path), allow_remote=False) == content


def test_damaged_and_oversized_files_are_refused(monkeypatch, tmp_path):
    whole = saved(picture(0))
    for content, message in ((whole[:2000], "damaged"), (b"<html>", "is none of PNG")):
        with pytest.raises(BadInput, match=message):
            decode_image(content)
    for content in (movie()[:200], b"#EXTM3U\n#EXTINF:1,\nother.ts\n"):
        with pytest.raises(BadInput, match="damaged, or no video"):
            decode_video(content, 2, 8)
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    for decode in (lambda: decode_image(whole), lambda: decode_video(movie(), 2, 8)):
        with pytest.raises(BadInput, match="pixels, and the limit is 1,000"):
            decode()
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    (tmp_path / "a.png").write_bytes(whole)
    with pytest.raises(BadInput, match="larger than a file may be"):
        file_bytes("a.png", str(tmp_path), allow_remote=False)


def test_paths_and_uris_give_the_same_bytes_and_addresses_need_permission(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(content := saved(shade(9)))
    for source in ("a b.png", str(path), path.as_uri(), data_uri(shade(9)), content):
        assert file_bytes(source, str(tmp_path), allow_remote=False) == content
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/a%20b.png"
        try:
            assert file_bytes(address, "", allow_remote=True) == content
            with pytest.raises(BadInput, match="answers 404"):
                file_bytes(f"{address}x", "", allow_remote=True)
            with pytest.raises(BadInput, match=r"set vision\.allow_remote"):
                file_bytes(address, "", allow_remote=False)
        finally:
            server.shutdown()


def test_a_damaged_avif_and_an_unknown_codec_are_bad_input():
    whole = saved(picture(0), "AVIF")
    pixels = whole.index(b"mdat") + 4
    with pytest.raises(BadInput, match="it is damaged"):
        decode_image(whole[:pixels].ljust(len(whole), b"\0"))
    with pytest.raises(BadInput, match="no decoder for its codec"):
        decode_video(recording(range(4), "avi").replace(b"FMP4", b"ZZZZ"), 2, 8)


@pytest.mark.parametrize("container", ["matroska", "avi", "mp4"])
def test_a_video_that_is_cut_short_is_refused_but_not_one_whose_sound_goes_on(tmp_path, container):
    options = {"movflags": "faststart"} if container == "mp4" else {}
    for seconds_of_sound in (9, 0):
        with av.open(str(path := tmp_path / "film"), "w", format=container, options=options) as output:
            stream = output.add_stream("mpeg4", 10, width=64, height=64)
            if seconds_of_sound:
                silence = np.zeros((1, 16000 * seconds_of_sound), np.int16)
                frame = av.AudioFrame.from_ndarray(silence, layout="mono")
                frame.sample_rate, sound = 16000, output.add_stream("aac", 16000, layout="mono")
                output.mux([*sound.encode(frame), *sound.encode()])
            for number in range(40):
                output.mux(stream.encode(av.VideoFrame.from_image(picture(number))))
            output.mux(stream.encode())
        whole = path.read_bytes()
        assert len(decode_video(whole, 2, 32).frames) == 8
    with pytest.raises(BadInput, match="it is cut short after"):
        decode_video(whole[: len(whole) // 2], 2, 32)


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
@pytest.mark.parametrize("swaps", [False, True])
def test_a_video_is_turned_and_mirrored_as_its_matrix_says(signs, swaps):
    """A stored point (x, y) is shown at (a x + c y, b x + d y)."""
    with av.open(file := io.BytesIO(), "w", format="mp4") as output:
        stream = output.add_stream("png", 10, width=8, height=4, pix_fmt="rgb24")
        output.mux([*stream.encode(av.VideoFrame.from_image(stored := picture(0, 4, 8))), *stream.encode()])
    across, down = (sign << 16 for sign in signs)
    a, b, c, d = (0, down, across, 0) if swaps else (across, 0, 0, down)
    content = bytearray(file.getvalue())
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, a, b, 0, c, d)
    shown = np.asarray(stored).swapaxes(0, int(swaps))[:: signs[1], :: signs[0]]
    assert np.array_equal(decode_video(bytes(content), 2, 8).frames[0], shown)
