"""A user's function is named as `file.py:function`, and loaded here."""

import functools
import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from paceline.protocol.errors import BadInput, suggestion
from paceline.workers.runtime.code_copy import CodeCopy, spec_of_source


def load_function(reference: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")
    module = _load_module(Path(file), read_source(Path(file)))
    if not callable(function := getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise BadInput(f"{file} has no function '{name}'; {suggestion(name, functions)}")
    return function


def read_source(path: Path) -> bytes:
    """In a job's actors and their processes, it returns the file as it was when the job started."""
    if copy := CodeCopy.of_this_job():
        copy.install()
        if (source := copy.read(path)) is not None:
            return source
    if not path.is_file() or path.suffix != ".py":
        hint = f"; did you mean {path.name}.py?" if Path(f"{path}.py").is_file() else ""
        raise BadInput(f"{path} {'is not a Python file' if path.exists() else 'does not exist'}{hint}")
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


@functools.cache
def _load_module(path: Path, source: bytes) -> ModuleType:
    """The module gets a private name, so that a file called `math.py` replaces nothing."""
    name = f"_paceline_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = spec_of_source(name, path, source)
    assert spec
    assert spec.loader
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise BadInput(f"{path} failed to load: {describe_failure(error, str(path))}") from error
    return module


def describe_failure(error: BaseException, file: str) -> str:
    """Returns one line with the error and the last place in the user's `file` that it passed."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}" + (f" ({Path(file).name}, line {lines[-1]})" if lines else "")
