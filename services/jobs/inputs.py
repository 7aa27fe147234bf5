"""A Python program may give a job callables and rows. They are written to the run folder, and named there.

From then on the job is like any other, so its `job.yaml` resumes it without the program. Each file is named
by its contents, so none that a run has used is ever replaced by another.
"""

import base64
import functools
import inspect
import io
import json
import linecache
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash

from paceline.protocol.config.data import SourceSpec
from paceline.protocol.config.functions import PICKLED
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import MAX_NESTING, with_paths
from paceline.protocol.errors import BadInput
from paceline.services.jobs.fingerprint import Fingerprint, importable_name
from paceline.services.run.folder import RunFolder
from paceline.workers.runtime.code_copy import is_users_module
from paceline.workers.runtime.pickled import PYTHON, PickleHeader, dump_functions

MAX_PICKLE_BYTES = 2**28  # Every process that scores or runs a tool loads its own copy.
_UNWRITTEN = "/(in memory)"  # The run folder is known only once the job is valid, so this stands in for it.
_FUNCTIONS = f"functions{PICKLED}"
# These take code. A reward's options do only in `by_source`.
_CODE_KEYS = ("reward", "name", "tools", "environment", "agent", "function", "loss", "advantage")


class Inputs:
    def __init__(self) -> None:
        self._functions: dict[str, Any] = {}
        self._rows: dict[str, Any] = {}  # by the name that stands in for them

    def named(self, value: Any, keys: tuple[str, ...] = ()) -> Any:
        """Returns the settings as a job file would hold them, with a name for each callable and dataset."""
        if len(keys) > MAX_NESTING:
            raise BadInput(f"{'.'.join(keys[:3])} is past the limit of {MAX_NESTING} levels")
        if keys == ("data",) and _is_rows(value):
            raise BadInput('data: say what the rows are for, as in data={"train": rows, "eval": held_out}')
        if _takes_source(keys):
            if _is_rows(value):
                self._rows[name := f"{_UNWRITTEN}/{'.'.join(keys)}"] = value
                return name
            # pydantic would take it for a list of files, and read a stream to its end.
            if not isinstance(value, str | os.PathLike | Mapping | list | tuple | SourceSpec | None):
                raise BadInput(
                    f"{'.'.join(keys)}: rows are a list of dicts or a datasets.Dataset, "
                    f"not a {type(value).__name__}"
                )
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, Mapping):
            return {key: self.named(item, (*keys, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.named(item, (*keys, str(index))) for index, item in enumerate(value)]
        if callable(value):
            return self._reference_to(value, keys)
        if "options" in keys and not isinstance(value, str | int | float | None):
            raise BadInput(
                f"{'.'.join(keys)}: an option holds text, numbers, lists and dicts, not {value!r:.80}; "
                "bind it to the function with functools.partial"
            )
        return value

    @contextmanager
    def written(self, job: JobSpec) -> Iterator[JobSpec]:
        """Yields the job with its inputs' paths. A job that does not start leaves nothing behind."""
        if not (self._functions or self._rows):
            yield job
            return
        folder = RunFolder.of(job)
        folder.check()
        missing = [path for path in (folder.inputs, *folder.inputs.parents) if not path.exists()]
        earlier = set(folder.inputs.glob("*"))
        paths: dict[str, Path] = {}
        try:
            try:
                folder.inputs.mkdir(parents=True, exist_ok=True)
                with TemporaryDirectory(prefix=".", dir=folder.inputs) as staging:
                    for name, rows in self._rows.items():
                        paths[name] = _write_rows(rows, Path(name).name, Path(staging))
                    if self._functions:
                        paths[f"{_UNWRITTEN}/{_FUNCTIONS}"] = _write_functions(self._functions, Path(staging))
            except OSError as error:
                raise BadInput(f"output: cannot write to {folder.inputs}: {error.strerror}") from None

            def place(name: str) -> str:
                return str(paths.get(name, name))

            yield with_paths(job, source=place, code=place, model=str)
        finally:
            ours = {folder.inputs / path.relative_to(folder.inputs).parts[0] for path in paths.values()}
            _remove_unused(ours - earlier, missing, folder)

    def _reference_to(self, function: Any, keys: tuple[str, ...]) -> str:
        key = next((key for key in reversed(keys) if not key.isdecimal()), "")
        if keys[-3:-1] != ("options", "sources") and (key not in _CODE_KEYS or "options" in keys):
            raise BadInput(f"{'.'.join(keys)} takes no function")
        if (found := importable_name(function)) and found[1].isidentifier():
            return ":".join(found)
        name = first = _name_of(function)
        number = 1
        while self._functions.setdefault(name, function) is not function:
            name = f"{first}_{(number := number + 1)}"
        return f"{_UNWRITTEN}/{_FUNCTIONS}:{name}"


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = str(getattr(function, "__name__", type(function).__name__)).strip("<>")
    return name if name.isidentifier() else "function"


def _write_functions(functions: dict[str, Any], staging: Path) -> Path:
    try:
        found = Fingerprint(functions)
        cells = {name: linecache.getlines(name) for name in sorted(found.files) if not Path(name).exists()}
        folders = [str(Path(each).absolute()) for each in sys.path]
        own = [folder for folder in folders if is_users_module(Path(folder, "module.py"))]
        content = dump_functions(
            functions, PickleHeader(found.digest, PYTHON, sorted(found.modules), own, cells)
        )
    except Exception as error:  # An object may refuse in any way.
        raise BadInput(
            f"{_culprit(functions)} cannot be sent to the job's processes ({type(error).__name__}: {error}); "
            "create clients, locks and open files within the function, or import it from a module"
        ) from error
    if len(content) > MAX_PICKLE_BYTES:
        raise BadInput(
            f"{', '.join(functions)} would take {len(content) / 2**20:,.0f} MiB with the values in use, "
            f"past the limit of {MAX_PICKLE_BYTES // 2**20} MiB; load large values within the function"
        )
    (file := staging / _FUNCTIONS).touch(0o600)  # A function may have captured a key.
    file.write_bytes(content)
    (home := staging.parent / f"code-{found.digest[:16]}").mkdir(exist_ok=True)
    return file.replace(home / _FUNCTIONS)


def _culprit(functions: dict[str, Any]) -> str:
    """Names the first function that cannot be pickled, and the variable at fault if it has one."""
    for name, function in functions.items():
        if _fails(function):
            used = inspect.getclosurevars(function) if inspect.isfunction(function) else None
            values = {**used.globals, **used.nonlocals} if used else {}
            variable = next((key for key, value in values.items() if _fails(value)), None)
            return f"'{name}' uses '{variable}', which" if variable else f"'{name}'"
    return ", ".join(functions)


def _fails(value: Any) -> bool:
    try:
        Fingerprint(value)
    except Exception:
        return True
    return False


def _is_dataset(value: Any) -> bool:
    """Whoever holds one has imported `datasets`, which is slow to import."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(value, datasets.Dataset | datasets.DatasetDict)


def _takes_source(keys: tuple[str, ...]) -> bool:
    if keys[:2] not in (("data", "train"), ("data", "eval")):
        return False
    return len(keys) == 2 or keys[-1] == "path" or (len(keys) == 3 and keys[-1].isdecimal())


def _is_rows(value: Any) -> bool:
    """A list of dicts may also be a list of sources, each `{path, weight, ...}`."""
    if not (isinstance(value, list | tuple) and value and isinstance(first := value[0], Mapping)):
        return _is_dataset(value)
    return not (_is_dataset(first) or ("path" in first and first.keys() <= SourceSpec.model_fields.keys()))


def _write_rows(rows: Any, key: str, staging: Path) -> Path:
    if _is_dataset(rows):
        _save_dataset(rows, key, written := staging / key)
        files = sorted(written.rglob("*.arrow"))
    else:
        _save_list(rows, key, written := staging / f"{key}.jsonl")
        files = [written]
    digest = xxhash.xxh3_64()
    for file in files:
        digest.update(bytes(file.relative_to(written)))  # It names the split.
        with file.open("rb") as content:
            while block := content.read(2**20):
                digest.update(block)
    target = staging.parent / f"rows-{digest.hexdigest()}{'' if written.is_dir() else '.jsonl'}"
    return target if target.exists() else written.rename(target)


def _save_dataset(dataset: Any, key: str, folder: Path) -> None:
    from paceline.services.data.readers.hub import without_progress_bars  # `datasets` is slow to import.

    for split in dataset.values() if isinstance(dataset, Mapping) else [dataset]:
        if split.format["type"] == "custom":
            raise BadInput(f"{key}: a dataset's transform cannot be saved with the run; apply it with .map")
        if not len(split):  # `datasets` cannot load it again.
            raise BadInput(f"{key}: the dataset, or one of its splits, has no rows")
    with without_progress_bars():
        dataset.with_format(None).save_to_disk(str(folder))


def _save_list(rows: Any, key: str, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise BadInput(f"{key}[{number}]: a row is a dict, not {row!r:.80}")
            try:
                file.write(json.dumps(row, default=_as_json) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                raise BadInput(f"{key}[{number}]: {error}") from None


def _as_json(value: Any) -> Any:
    from PIL.Image import Image

    if isinstance(value, Image):
        value.convert("RGB" if value.mode == "CMYK" else value.mode).save(content := io.BytesIO(), "png")
        value = content.getvalue()
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, os.PathLike):
        return str(Path(value).absolute())
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
        return value.tolist()
    raise TypeError(f"a row holds text, numbers, lists, dicts and images, not {value!r:.80}")


def _remove_unused(new: set[Path], made: list[Path], folder: RunFolder) -> None:
    """`made` are the folders that did not exist, the innermost first."""
    applied = folder.applied_job.read_text() if folder.applied_job.exists() else ""
    for path in new:
        if path.name in applied:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    with suppress(OSError):  # It stops at the first that holds something.
        for path in made:
            path.rmdir()
