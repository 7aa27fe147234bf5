"""A job's rewards, tools, environment, agent and losses, with the user's modules that they import."""

import importlib.util
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

import xxhash

from paceline.protocol.config.functions import is_module_name
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import with_paths
from paceline.protocol.config.secret_options import with_secret_values
from paceline.protocol.errors import BadInput
from paceline.workers.episodes.program_files import program_digests
from paceline.workers.runtime.code_copy import CODE_COPY, CodeCopy, is_users_module
from paceline.workers.runtime.pickled import PickleHeader
from paceline.workers.runtime.plugins import imported_names, load_function, packages_around, read_source

WRITTEN_BY_THE_JOB = "written by the job"  # stands for the digest of a file that is the job's output
_MAX_DATA_BYTES = 2**26


@dataclass(frozen=True)
class UserCode:
    sources: dict[Path, bytes] = field(default_factory=dict, repr=False)  # The files that the job names lead.
    folder: Path | None = None  # where every node finds the copy while the job runs
    data_digests: dict[str, str] = field(default_factory=dict)  # of other files that loading them reads
    program_digests: dict[str, str] = field(default_factory=dict)  # of an agent that is a command

    @property
    def environment(self) -> dict[str, str]:
        """The job's actors get these variables."""
        return {CODE_COPY: str(self.folder)} if self.folder and self.folder.is_dir() else {}

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Actors that start within the block run this code, whatever becomes of its files."""
        if self.folder is None:
            yield
            return
        try:
            CodeCopy(self.folder).create(self.sources, map(Path, self.data_digests))
            yield
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)

    def digests(self) -> dict[str, str]:
        """Returns digests by path, including the modules that have joined the copy since the start."""
        sources = self.sources | (CodeCopy(self.folder).sources() if self.folder else {})
        digests = {str(path): source_digest(source) for path, source in sources.items()}
        digests |= self.data_digests | self.program_digests
        overwritten = CodeCopy(self.folder).overwritten() if self.folder else []
        return digests | dict.fromkeys(map(str, overwritten), WRITTEN_BY_THE_JOB)


def source_digest(source: bytes) -> str:
    header = PickleHeader.of(source)
    return header.digest if header else xxhash.xxh3_128_hexdigest(source)


def with_users_files(job: JobSpec) -> JobSpec:
    """A module that is not installed is named by its file, which the job then copies and compares."""

    def file_of(module: str) -> str:
        try:
            spec = importlib.util.find_spec(module)
        except Exception:  # It imports the packages around it. Loading the function names the cause.
            return module
        return spec.origin if spec and spec.origin and is_users_module(Path(spec.origin)) else module

    return with_paths(job, source=str, code=str, model=str, module=file_of)


def named_functions(job: JobSpec) -> list[str]:
    """Lists the user's functions and classes, each as `file.py:name`. Installed modules are left out."""
    names = [
        name for part in job.function_rewards for name in (part.name, *part.functions_by_source.values())
    ]
    names += [*job.rollout.tools, job.rollout.environment or "", *job.algorithm.files().values()]
    if job.rollout.agent and job.rollout.agent.function:
        names.append(job.rollout.agent.function)
    return [name for name in names if ":" in name and not is_module_name(name.rpartition(":")[0])]


def read_code(job: JobSpec) -> UserCode:
    is_program = job.rollout.agent and job.rollout.agent.command
    agent = with_secret_values(job.rollout).agent if is_program else None
    program = program_digests(agent.command) if agent and agent.command else {}
    if not (functions := named_functions(job)):
        return UserCode(program_digests=program)
    files = [Path(name.rpartition(":")[0]) for name in functions]
    sources = {_normal(file): read_source(file) for file in files}
    data_files: set[Path] = set()
    for name, file in zip(functions, files, strict=True):  # A file may add to `sys.path` as it loads.
        with _opened_files().recorded_for(file) as opened:
            load_function(name)
        data_files |= {path for path in opened if _is_data_file(path, _normal(file).parent, job)}
    origins: dict[str, Path] = {}
    for file in dict.fromkeys(files):
        for module, path in _imported_by(file, sources):
            if module and (other := origins.setdefault(module, path)) != path:
                raise BadInput(
                    f"{other} and {path} are both imported as '{module}', so one would hide the other; "
                    "rename one"
                )
    data_digests = {str(path): source_digest(path.read_bytes()) for path in sorted(data_files - set(sources))}
    folder = Path(job.output or "", "logs") / f".code-{secrets.token_hex(6)}"
    return UserCode(sources, folder, data_digests, program)


class _OpenedFiles:
    """Records the files that are opened for reading only. Python cannot remove an audit hook again."""

    def __init__(self) -> None:
        self._by_module: dict[Path, set[Path]] = {}  # It is kept, as a process loads each module once.
        self._current: set[Path] | None = None
        sys.addaudithook(self._on_event)

    @contextmanager
    def recorded_for(self, module: Path) -> Iterator[set[Path]]:
        self._current = self._by_module.setdefault(module, set())
        try:
            yield self._current
        finally:
            self._current = None

    def _on_event(self, event: str, arguments: tuple) -> None:
        if event == "open" and self._current is not None:
            path, _, flags = arguments
            if not isinstance(path, int) and flags & os.O_ACCMODE == os.O_RDONLY:
                self._current.add(_normal(Path(os.fsdecode(path))))


_opened_files = cache(_OpenedFiles)


def _is_data_file(path: Path, home: Path, job: JobSpec) -> bool:
    """A rubric or a script counts. Libraries, hidden files such as `.env`, and large files do not."""
    is_library = path.suffix in (".py", ".pyc") and not is_users_module(path)
    if not path.is_relative_to(home) or is_library or not path.is_file():
        return False
    if any(part.startswith(".") or part == "site-packages" for part in path.relative_to(home).parts):
        return False
    is_output = job.output and path.is_relative_to(job.output) and not home.is_relative_to(job.output)
    return not is_output and path.stat().st_size <= _MAX_DATA_BYTES


def _imported_by(file: Path, sources: dict[Path, bytes]) -> Iterator[tuple[str | None, Path]]:
    """Adds to `sources` all that import statements reach, those within functions too. None of it is run.

    It yields each file with its module's name, or with None if the import was relative.
    """
    packages = packages_around(_normal(file))
    homes = [str(file.parent), *(str(package.parent) for package in packages[:1])]
    waiting, seen = [_normal(file)], set[tuple[str | None, Path]]()
    while waiting:
        path = waiting.pop()
        for level, name in imported_names(sources[path]):
            for module, origin in _files_beside(path, level, name) if level else _files_of(name, homes):
                if (module, origin) not in seen:
                    seen.add((module, origin))
                    if origin not in sources:
                        sources[origin] = read_source(origin)
                    waiting.append(origin)
                    yield module, origin


def _files_beside(importer: Path, level: int, name: str) -> Iterator[tuple[None, Path]]:
    """Yields the files of a relative import, which also runs the packages around the importer."""
    yield from ((None, package / "__init__.py") for package in packages_around(importer))
    if level <= len(importer.parents):
        spec = _spec_in([str(importer.parents[level - 1])], name.partition(".")[0])
        yield from ((None, origin) for _, origin in _files_below(spec, name))


def _files_of(name: str, homes: list[str]) -> Iterator[tuple[str, Path]]:
    return _files_below(_top_level_spec(name.partition(".")[0], homes), name)


def _files_below(spec: ModuleSpec | None, name: str) -> Iterator[tuple[str, Path]]:
    """Yields the files of `a`, `a.b` and `a.b.c`, as far as those are the user's modules. `spec` is `a`'s."""
    module, *rest = name.split(".")
    while spec:
        if spec.origin:
            if not is_users_module(origin := _normal(Path(spec.origin))) or not origin.is_file():
                return
            yield module, origin
        if not rest or not spec.submodule_search_locations:
            return
        folders, part = list(spec.submodule_search_locations), rest.pop(0)
        module, spec = f"{module}.{part}", _spec_in(folders, part)


def _top_level_spec(name: str, homes: list[str]) -> ModuleSpec | None:
    """`sys.modules` is passed over, and `homes` come first: this process may have loaded other jobs' code."""
    found = next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
    if found and found.origin and not is_users_module(Path(found.origin)):
        return None
    beside = _spec_in(homes, name)
    return beside if beside and (beside.origin or not (found and found.origin)) else found


def _spec_in(folders: list[str], name: str) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, folders)
    if spec and not spec.origin:  # Its own list of folders would follow `sys.path`.
        spec.submodule_search_locations = [str(Path(folder, name)) for folder in folders]
    return spec


def _normal(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 - it also removes `..`
