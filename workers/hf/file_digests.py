"""A model's files are known by their digests. A large one is read once per machine, until it changes."""

import hashlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import xxhash
from filelock import FileLock

from paceline.protocol.messages import FileDigest

CACHED_FROM_BYTES = 2**26
_SETTLED_SECONDS = 2  # A second write within a file system's tick would leave the same times.
_READ_BYTES = 2**23
_IGNORED_CONFIG_KEYS = ("transformers_version", "_name_or_path")


def file_digests(
    folder: Path, names: Sequence[str], known: Mapping[str, FileDigest]
) -> dict[str, FileDigest]:
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda name: _file_digest(folder / name, known.get(name)), names)
        return dict(zip(names, found, strict=True))


def sum_of(digests: Sequence[str]) -> str:
    """It is the same in any order and any grouping, so the way that weights are sharded does not count."""
    return f"{sum(int(digest, 16) for digest in digests) % 2**128:032x}"


def _file_digest(path: Path, known: FileDigest | None) -> FileDigest:
    found = path.stat()
    stamp = f"{found.st_size}-{found.st_ino}-{found.st_mtime_ns}-{found.st_ctime_ns}"
    if known and known.stamp == stamp:
        return known
    if time.time() - found.st_ctime < _SETTLED_SECONDS:
        return FileDigest(digest=_read_digest(path), stamp="")
    digest = _cached_digest(path, stamp) if found.st_size >= CACHED_FROM_BYTES else _read_digest(path)
    return FileDigest(digest=digest, stamp=stamp)


def _cached_digest(path: Path, stamp: str) -> str:
    """A lock lets only one of a node's ranks read the file. A read-only home only costs time."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paceline", "digests")
    entry = cache / xxhash.xxh3_128_hexdigest(bytes(path.resolve()))
    with ExitStack() as stack:
        with suppress(OSError, ValueError):
            cache.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock")))
            if (cached := FileDigest.model_validate_json(entry.read_bytes())).stamp == stamp:
                return cached.digest
        digest = _read_digest(path)
        with suppress(OSError):
            entry.write_text(FileDigest(digest=digest, stamp=stamp).model_dump_json())
        return digest


def _read_digest(path: Path) -> str:
    """Checkpoints hold these, so how they are computed must never change."""
    with suppress(ValueError):  # A file that is half written differs by its bytes.
        if path.suffix == ".safetensors":
            return _tensors_digest(path)
        if path.name == "config.json":
            settings = json.loads(path.read_bytes())
            settings = {key: value for key, value in settings.items() if key not in _IGNORED_CONFIG_KEYS}
            return xxhash.xxh3_128_hexdigest(json.dumps(settings, sort_keys=True).encode())
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _tensors_digest(path: Path) -> str:
    """Covers every tensor's name, type, shape and bytes. The library would hold a whole tensor in memory."""
    digests = []
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(header_bytes, path.stat().st_size)))
        header.pop("__metadata__", None)
        for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = tensor["data_offsets"]
            digest = xxhash.xxh3_128(json.dumps([name, tensor["dtype"], tensor["shape"]]).encode())
            file.seek(8 + header_bytes + start)
            for offset in range(start, end, _READ_BYTES):
                digest.update(file.read(min(_READ_BYTES, end - offset)))
            digests.append(digest.hexdigest())
    return sum_of(digests)
