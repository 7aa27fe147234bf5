"""All users' code is loaded here: from a file, from an installed module, or from a program's pickle."""

import ast
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from paceline.protocol.config.functions import PICKLED, is_module_name
from paceline.protocol.errors import BadInput, suggestion
from paceline.workers.runtime.code_copy import CodeCopy, is_users_module, spec_of_source
from paceline.workers.runtime.pickled import PickleHeader, load_functions


def load_function(reference: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    source = None if is_module_name(place) else read_source(Path(place))
    copy = CodeCopy.of_this_job()
    try:
        with copy.serving_reads() if copy else nullcontext():
            module = importlib.import_module(place) if source is None else _load_file(Path(place), source)
            function = getattr(module, name, None)  # A lazy module imports more at this point.
    except (Exception, SystemExit) as error:
        cause = error if isinstance(error, BadInput) else describe_failure(error, place)
        raise BadInput(f"{place} failed to load: {cause}") from error
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise BadInput(f"{place} has no function '{name}'; {suggestion(name, functions)}")
    return function


def forget_users_modules(references: list[str]) -> None:
    """Each runs again when it is next loaded, as do the modules of `references`. Libraries stay loaded."""
    _load_file.cache_clear()
    named = {reference.rpartition(":")[0] for reference in references}
    for name, module in list(sys.modules.items()):
        if name in named or is_users_module(Path(inspect.getattr_static(module, "__file__", None) or "")):
            del sys.modules[name]


def read_source(path: Path) -> bytes:
    """In a job's actors and their processes, it returns the file as it was when the job started."""
    if (source := _copy_of(path)) is not None:
        return source
    if not path.is_file() or path.suffix not in (".py", PICKLED):
        hint = f"; did you mean {path.name}.py?" if Path(f"{path}.py").is_file() else ""
        raise BadInput(f"{path} {'is not a Python file' if path.exists() else 'does not exist'}{hint}")
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def packages_around(file: Path) -> list[Path]:
    """Lists the folders of the packages that hold the file, the outermost first."""
    folders: list[Path] = []
    for folder in file.absolute().parents[:-1]:
        if not _is_package(folder):
            break
        folders.insert(0, folder)
    return folders


def imported_names(source: bytes) -> Iterator[tuple[int, str]]:
    """Yields each name after the number of its leading dots."""
    if header := PickleHeader.of(source):
        yield from ((0, name) for name in header.modules)
        return
    with suppress(SyntaxError, ValueError):  # Its import says so, if it ever comes to that.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from ((0, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    yield node.level, ".".join(filter(None, (node.module, alias.name)))


def describe_failure(error: BaseException, file: str) -> str:
    """Returns one line with the error and the last place in the user's `file` that it passed."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}" + (f" ({Path(file).name}, line {lines[-1]})" if lines else "")


def _copy_of(path: Path) -> bytes | None:
    if not (copy := CodeCopy.of_this_job()):
        return None
    copy.install()
    return copy.read(path)


def _is_package(folder: Path) -> bool:
    return _copy_of(folder / "__init__.py") is not None or (folder / "__init__.py").is_file()


@functools.cache
def _load_file(path: Path, source: bytes) -> ModuleType:
    """The module gets a private name, so that a file called `math.py` replaces nothing."""
    name = _private_name(path)
    if path.suffix == PICKLED:
        vars(module := ModuleType(name)).update(load_functions(source))
        return module
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    if packages := packages_around(path):
        sys.path.append(str(packages[0].parent))  # and its own package, by name
    if _imports_relatively(path, source):
        packages = packages[:-1] if path.stem == "__init__" else packages or [path.absolute().parent]
        if packages:
            name = ".".join([_import_name(packages[0]), *(folder.name for folder in packages[1:]), name])
    return _executed(spec_of_source(name, path, source))


def _imports_relatively(path: Path, source: bytes) -> bool:
    """Only then does a file need its package, whose `__init__.py` may import much else."""
    return any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(ast.parse(source, path)))


def _import_name(package: Path) -> str:
    """Where its own name leads to another package, such as an installed copy, it gets a private one."""
    found = importlib.util.find_spec(package.name) if package.name.isidentifier() else None
    if found and list(found.submodule_search_locations or ()) == [str(package)]:
        return package.name
    if (name := _private_name(package)) not in sys.modules:
        start = package / "__init__.py"
        _executed(spec_of_source(name, start, read_source(start) if _is_package(package) else b""))
    return name


def _private_name(path: Path) -> str:
    return f"_paceline_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def _executed(spec: ModuleSpec | None) -> ModuleType:
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module
