"""The files that make up an agent's program.

Another interpreter runs them where they lie, so the job cannot run a copy. It compares them instead.
"""

import ast
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import xxhash

from paceline.workers.runtime.plugins import imported_names

_JAVASCRIPT = (".js", ".mjs", ".cjs", ".ts", ".mts")
_SCRIPTS = (".py", ".sh", ".bash", ".rb", ".pl", ".lua", ".jl", ".R", *_JAVASCRIPT)
# Other files that a command names may be its logs or caches.
_OTHER_PARTS = (".jar", ".pyz", ".toml", ".yaml", ".yml")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "node_modules"}
_PATH = re.compile(r"[\w./+@-]+")
_COMMENT_LINE = re.compile(r"^[ \t]*(#|//).*", re.MULTILINE)


def program_digests(command: list[str]) -> dict[str, str]:
    """Returns digests by path: of the files that the command names, and of the scripts that those reach."""
    here = Path()
    named = [here / name for word in command for name in (word, *_PATH.findall(word))]
    for flag, module in pairwise(command):
        if flag == "-m":
            named += _module_files(here, f"{module}.__main__")
    # Python finds modules beside the script that it was started with, so each file comes with that folder.
    waiting = [(file, file.parent) for file in _own_files(named) if _is_part(file)]
    seen = dict.fromkeys(waiting)
    while waiting:
        file, home = waiting.pop()
        for other in _own_files(list(_reached_from(file, [file.parent, home, here]))):
            if (other, home) not in seen:
                seen[other, home] = None
                waiting.append((other, home))
    return {str(file): digest for file, _ in seen if (digest := digest_now(file))}


def digest_now(file: Path) -> str | None:
    """It is None for a file that cannot be read. An unchanged file is not read again."""
    try:
        status = file.stat()
        return _digest(file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError:
        return None


@lru_cache(maxsize=4096)
def _digest(file: Path, version: tuple[int, ...]) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, xxhash.xxh3_128).hexdigest()


def _own_files(paths: list[Path]) -> list[Path]:
    """Interpreters, tools and libraries are left out, as they are for a function."""
    files = [Path(os.path.abspath(path)) for path in paths if os.path.isfile(path)]  # noqa: PTH100, PTH113
    return [file for file in files if not _is_installed(file)]


def _is_installed(file: Path) -> bool:
    if _LIBRARY_FOLDERS.intersection(file.parts):
        return True
    if file.suffix in _SCRIPTS:
        return False
    is_in_environment = any((file.parent.parent / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
    return is_in_environment or str(file.parent) in os.get_exec_path() or file.match("bin/python*")


def _is_part(file: Path) -> bool:
    return file.suffix in _SCRIPTS + _OTHER_PARTS or (not file.suffix and os.access(file, os.X_OK))


def _reached_from(file: Path, folders: list[Path]) -> Iterator[Path]:
    """Yields the paths at which a script's imports, and the other scripts that it names, may lie."""
    text = _script_text(file)
    if file.suffix == ".py" or "python" in text.partition("\n")[0]:
        for level, name in imported_names(text.encode()):
            for folder in file.parents[level - 1 : level] if level else folders:
                yield from _module_files(folder, name)
        names = _string_literals(text)
    else:
        names = _PATH.findall(_COMMENT_LINE.sub("", text))
    for name in dict.fromkeys(names):
        if name.endswith(_SCRIPTS):  # A shell writes "$HERE/agent.py", so the last part is tried too.
            yield from (folder / each for folder in folders for each in (name, Path(name).name))
        elif file.suffix in _JAVASCRIPT and name.startswith(("./", "../")):
            yield from (
                file.parent / f"{stem}{end}" for stem in (name, f"{name}/index") for end in _JAVASCRIPT
            )


def _script_text(file: Path) -> str:
    """It is empty for a compiled program, and for a file of settings."""
    with suppress(OSError), file.open("rb") as content:
        start = content.read(2)
        if file.suffix in _SCRIPTS or start == b"#!":
            return (start + content.read()).decode(errors="replace")
    return ""


def _module_files(folder: Path, name: str) -> Iterator[Path]:
    for part in name.split("."):
        folder /= part
        yield from (Path(f"{folder}.py"), folder / "__init__.py")


def _string_literals(source: str) -> list[str]:
    with suppress(SyntaxError, ValueError):
        constants = (
            node.value for node in ast.walk(ast.parse(source.encode())) if isinstance(node, ast.Constant)
        )
        return [value for value in constants if isinstance(value, str) and _PATH.fullmatch(value)]
    return []
