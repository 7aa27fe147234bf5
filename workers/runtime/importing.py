"""Garbage collection is paused during large imports.

torch and its kin make a million objects that live on, and searching them for cycles again and again takes a
fifth of a process's start.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

IN_ACTOR = "PACELINE_ACTOR"  # set in an actor's environment


@contextmanager
def collection_paused() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        resume_collection()


def resume_collection() -> None:
    gc.freeze()  # Later collections skip them too.
    gc.enable()
