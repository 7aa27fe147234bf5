"""Callables that exist only in a program's memory, such as lambdas, reach other processes in one file.

They are pickled together, so that they share their globals as the functions of one module do.
"""

import functools
import io
import json
import linecache
import pickle
import sys
from typing import Any, NamedTuple, Self

import cloudpickle

from paceline.protocol.errors import BadInput

_FIRST_LINE = b"# Functions that Paceline pickled\n"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class PickleHeader(NamedTuple):
    digest: str  # of what the callables do. Their pickle differs from one process to the next.
    python: str  # Bytecode belongs to one version.
    modules: list[str]  # that they import or refer to
    folders: list[str]  # in which the program finds its own modules
    cells: dict[str, list[str]]  # the lines of a notebook's cells, for tracebacks

    @classmethod
    def of(cls, content: bytes) -> Self | None:
        """Returns None for any other kind of file."""
        if not content.startswith(_FIRST_LINE):
            return None
        try:
            return cls(*json.loads(content.split(b"\n", 2)[1]))
        except (ValueError, TypeError):
            return None


def reduce_cached(value: Any) -> tuple | None:
    """A function under `functools.cache` is pickled by its name, which only the program itself knows."""
    if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == "__main__":
        return _cached, (value.__wrapped__, value.cache_parameters())
    return None


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def dump_functions(functions: dict[str, Any], header: PickleHeader) -> bytes:

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            reduced = reduce_cached(value) or super().reducer_override(value)
            if not (isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2):
                return reduced
            # With its tracking id, loading a class here would freeze the globals of the program's own one.
            make, (*arguments, _tracking_id, extra), *rest = reduced
            return make, (*arguments, None, extra), *rest

    Pickler(body := io.BytesIO()).dump(functions)
    return _FIRST_LINE + json.dumps(header).encode() + b"\n" + body.getvalue()


def load_functions(content: bytes) -> dict[str, Any]:
    if (header := PickleHeader.of(content)) is None:
        raise BadInput("it does not hold functions that run_job pickled")
    if header.python != PYTHON:
        raise BadInput(f"Python {header.python} wrote it, and this is {PYTHON}; run the job's program again")
    sys.path += [folder for folder in header.folders if folder not in sys.path]
    for name, lines in header.cells.items():
        linecache.cache.setdefault(name, (sum(map(len, lines)), None, lines, name))
    return pickle.loads(content.split(b"\n", 2)[2])
