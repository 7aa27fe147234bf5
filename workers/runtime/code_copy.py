"""Users' modules are imported from the copy that their job took when it started, as is what they then read.

A module keeps its own path as `__file__`, so it still finds the files beside it. A reward may also write
programs and import them, so a file that the job itself writes, or reloads, is read from the disk.
"""

import builtins
import io
import linecache
import os
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import IO, Any

CODE_COPY = "PACELINE_CODE_COPY"  # In an actor's environment, it names the copy's folder.
_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")), Path(__file__).absolute().parents[2])


def is_users_module(path: Path) -> bool:
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return path.suffix == ".py" and not is_installed and not any(map(path.is_relative_to, _NOT_THE_USERS))


class CodeCopy(MetaPathFinder):
    def __init__(self, folder: Path) -> None:
        self._files, self._start = folder / "files", folder / "start"
        self._written = folder / "written"  # It holds an entry for each file that the job has overwritten.

    @classmethod
    def of_this_job(cls) -> "CodeCopy | None":
        return cls(Path(os.environ[CODE_COPY])) if CODE_COPY in os.environ else None

    def create(self, sources: dict[Path, bytes], data_files: Iterable[Path]) -> None:
        self._files.mkdir(parents=True, exist_ok=True)
        self._start.touch()
        for path, source in sources.items():
            self._add(path, source)
        for path in filter(Path.is_file, data_files):
            self._add(path, path.read_bytes())

    def sources(self) -> dict[Path, bytes]:
        copies = filter(Path.is_file, self._files.rglob("*.py"))
        return {Path("/", copy.relative_to(self._files)): copy.read_bytes() for copy in copies}

    def overwritten(self) -> list[Path]:
        return [Path("/", mark.relative_to(self._written)) for mark in self._written.rglob("*.py")]

    def read(self, path: Path) -> bytes | None:
        """A module whose name is computed shows only when it is imported, and joins the copy then.

        It gives None if it is newer than the job's start, as does any file that the job has overwritten.
        """
        copy = self._copy_of(path)
        if self._mark_of(copy).exists():
            return None
        if not copy.is_file():
            if not path.is_file() or path.stat().st_mtime > self._start.stat().st_mtime:
                return None
            self._add(path, path.read_bytes())
        return copy.read_bytes()

    def install(self) -> None:
        if any(isinstance(finder, CodeCopy) for finder in sys.meta_path):
            return
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._note_writes)
        code_from_disk, open_from_disk = SourceFileLoader.get_code, io.open_code

        def copy_at(path: str) -> bytes | None:
            file = Path(os.fsdecode(path))
            return self.read(file) if is_users_module(file) else None

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            """A module that is loaded by its path, as with `spec_from_file_location`, passes no finder."""
            if (source := copy_at(loader.path)) is None:
                return code_from_disk(loader, name)
            return _FixedLoader(name, os.fsdecode(loader.path), source).get_code(name)

        def open_code(path: str) -> IO[bytes]:
            """`runpy.run_path` reads its file with this, and passes no loader."""
            return open_from_disk(path) if (source := copy_at(path)) is None else io.BytesIO(source)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        io.open_code = open_code

    @contextmanager
    def serving_reads(self) -> Iterator[None]:
        """Within the block, `open` reads a copied file from the copy, so every process loads one version."""
        self.install()
        open_from_disk = builtins.open

        def open_copy(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
            if not isinstance(file, int) and set(mode) <= set("rbt"):
                copy = self._copy_of(Path(os.fsdecode(file)))
                if copy.is_file() and not self._mark_of(copy).exists():  # An opener keeps the file's name.
                    options["opener"] = lambda _, flags: os.open(copy, flags)
            return open_from_disk(file, mode, *arguments, **options)

        builtins.open = io.open = open_copy
        try:
            yield
        finally:
            builtins.open = io.open = open_from_disk

    def _note_writes(self, event: str, arguments: tuple) -> None:
        if event == "os.rename":
            target = arguments[1]
        elif event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY:
            target = arguments[0]
        else:
            return
        if isinstance(target, int):
            return
        # `Path.is_file` would raise for a path that is too long below the copy, and so fail the write.
        if os.path.isfile(copy := self._copy_of(Path(os.fsdecode(target)))):  # noqa: PTH113
            self._mark_of(copy).mkdir(parents=True, exist_ok=True)

    def _mark_of(self, copy: Path) -> Path:
        return self._written / copy.relative_to(self._files)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        file = Path(spec.origin) if spec and spec.origin else None
        if file and not (spec and type(spec.loader) is SourceFileLoader and is_users_module(file)):
            return spec
        if file and target:  # `importlib.reload` asks for what the file holds now.
            return spec_of_source(name, file, file.read_bytes())
        # The job's own module comes first, even if it is gone, or one in the working folder has its name.
        places = [Path(folder, name.rpartition(".")[2]) for folder in path or sys.path]
        files = (each for place in places for each in (place / "__init__.py", Path(f"{place}.py")))
        file = next((each for each in files if self._copy_of(each).is_file()), file)
        if file and (source := self.read(file)) is not None:
            return spec_of_source(name, file, source)
        if spec is None and (folders := [str(place) for place in places if self._copy_of(place).is_dir()]):
            spec = ModuleSpec(name, None, is_package=True)  # a package without `__init__.py` that is gone
            spec.submodule_search_locations = folders
        return spec

    def _copy_of(self, path: Path) -> Path:
        return self._files / os.path.abspath(path).lstrip("/")  # noqa: PTH100 - it also removes `..`

    def _add(self, path: Path, source: bytes) -> None:
        (copy := self._copy_of(path)).parent.mkdir(parents=True, exist_ok=True)
        (partial := copy.with_name(uuid.uuid4().hex)).touch()
        if path.exists():  # A file that holds a key may be for its owner alone.
            partial.chmod(path.stat().st_mode | 0o600)
        partial.write_bytes(source)
        partial.replace(copy)


def spec_of_source(name: str, path: Path, source: bytes) -> ModuleSpec | None:
    return spec_from_file_location(name, path, loader=_FixedLoader(name, str(path), source))


class _FixedLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        code = self.source_to_code(self._source, self.path)
        # Tracebacks then show the lines that ran. An entry without a time is never read again from the disk.
        lines = decode_source(self._source).splitlines(keepends=True)
        linecache.cache[self.path] = len(self._source), None, lines, self.path
        return code
