"""The bytes behind a path, a data URI or an address."""

import base64
import binascii
import re
import unicodedata
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from paceline.protocol.errors import BadInput

MAX_BYTES = 2**28
_FETCH_SECONDS = 30


def describe(source: str | bytes) -> str:
    is_inline = isinstance(source, bytes) or source.startswith("data:")
    return "the file within the row" if is_inline else f"{source!s:.200}"


def file_bytes(source: str | bytes, folder: str, *, allow_remote: bool) -> bytes:
    """A relative path lies in `folder`."""
    if isinstance(source, bytes):
        content = source
    elif source.startswith("data:"):
        content = _inline(source)
    elif source.lower().startswith(("http://", "https://")):
        if not allow_remote:
            raise BadInput("it is remote; set vision.allow_remote: true to fetch such addresses")
        content = _fetched(source)
    else:
        content = _local(folder, unquote(urlsplit(source).path) if source.startswith("file:/") else source)
    if len(content) > MAX_BYTES:
        raise BadInput(f"it is larger than a file may be ({MAX_BYTES // 2**20} MiB)")
    return content


def _inline(uri: str) -> bytes:
    header, _, body = uri.partition(",")
    try:
        content = unquote_to_bytes(body)
        # This decoder takes both alphabets. The plain one would skip '-' and '_' without a word.
        return base64.urlsafe_b64decode(content + b"==") if header.lower().endswith(";base64") else content
    except (binascii.Error, ValueError):
        raise BadInput("its base64 is broken") from None


def _local(folder: str, name: str) -> bytes:
    """Tries the name as it is written, and then as a spreadsheet, Windows or macOS may have meant it."""
    tidy = name.strip().replace("\\", "/")
    names = name, tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy)
    try:
        # Only files: a pipe or a device might never end.
        if not (path := next(filter(Path.is_file, (Path(folder, each) for each in names)), None)):
            raise BadInput(_why_no_path(name) or f"there is no file {Path(folder, name)!s:.500}")
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise BadInput(_why_no_path(name) or f"it cannot be read: {error!s:.500}") from None


def _why_no_path(name: str) -> str | None:
    if scheme := re.match(r"[a-z0-9]{2,16}://", name):
        return f"{scheme[0]} addresses are not fetched; give a path, bytes, or an http or https address"
    if re.fullmatch(r"[A-Za-z0-9+/\s]{256,}={0,2}\s*", name):
        return "it is no path; if it is base64, put 'data:;base64,' before it"
    return None


def _fetched(address: str) -> bytes:
    import httpx

    content = bytearray()
    try:
        with httpx.stream("GET", address, timeout=_FETCH_SECONDS, follow_redirects=True) as reply:
            if not reply.is_success:
                raise BadInput(f"its server answers {reply.status_code}")
            for chunk in reply.iter_bytes():
                content += chunk
                if len(content) > MAX_BYTES:
                    break
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BadInput(f"it cannot be fetched: {error}") from None
    return bytes(content)
