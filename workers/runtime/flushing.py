"""What is flushed outlives a crash of the machine."""

import os
from pathlib import Path


def flush_folder(folder: Path) -> None:
    for written in (*folder.rglob("*"), folder):
        flush_to_disk(written)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
