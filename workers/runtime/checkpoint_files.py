"""The ranks and the controller hash and upload the files of a checkpoint in the same way."""

import hashlib
from pathlib import Path
from typing import Any

import fsspec
import fsspec.config
import xxhash

MOMENTS = "moments"  # It is in the names of the files that hold only the optimizer's.


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def open_url(url: str) -> tuple[Any, str]:
    """Returns the file system and the path in it. Nothing is cached, as other processes write there too."""
    # fsspec read its variables at import, before an actor got the job's. They may name the endpoint.
    fsspec.config.set_conf_env(fsspec.config.conf)
    return fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
