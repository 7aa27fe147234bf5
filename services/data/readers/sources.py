"""From a job's sources to their records: files, globs, folders, datasets and built-in tasks."""

import glob
import os
from collections.abc import Collection, Iterator, Sequence
from itertools import starmap
from pathlib import Path

from paceline.protocol.config.data import BUILTIN_DATA, HUB_DATA, DataSource, SourceSpec, is_hub_id
from paceline.protocol.errors import BadInput
from paceline.services.data.readers.blocks import Blocks, ParsedBlock, chunks, in_blocks
from paceline.services.data.readers.formats import MAX_ROW_CHARACTERS, SUFFIXES, TEXT_SUFFIXES, read_file
from paceline.services.data.readers.records import Records
from paceline.services.data.readers.splits import files_of_split
from paceline.services.data.readers.tasks import builtin_rows
from paceline.services.data.readers.unpacking import UnpackingBudget
from paceline.services.data.rows.mapping import Mapping

_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json")  # They lie beside a dataset's rows.
_OTHER_PACKINGS = (".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip")


def read_sources(sources: Sequence[DataSource], *, held_out: bool = False) -> Records:
    """Yields each record with its place, after the source's mapping. `held_out` chooses among splits."""
    for source in map(SourceSpec.of, sources):
        for block in read_blocks(source, held_out=held_out):
            yield from block.records()


def read_blocks(source: SourceSpec, *, held_out: bool) -> Blocks:
    mapping = Mapping(source)
    for name, blocks in _parts(source, mapping.names, held_out):
        block = None
        for block in blocks:
            if source.columns or source.template or source.system:
                yield from map(ParsedBlock, chunks(starmap(mapping.applied, block.records()), len(block)))
            else:
                yield block
        if block is None:
            raise BadInput(f"{name} has no rows")


def _parts(source: SourceSpec, wanted: Collection[str], held_out: bool) -> Iterator[tuple[str, Blocks]]:
    name = source.path
    if name.startswith(HUB_DATA) or is_hub_id(name, Path()):
        from paceline.services.data.readers.hub import read_hub  # `datasets` is slow to import.

        yield name, read_hub(source, MAX_ROW_CHARACTERS, held_out=held_out)
        return
    _refuse_idle(source, ("config", "revision"), "a Hub dataset")
    if name.startswith(BUILTIN_DATA):
        _refuse_idle(source, ("split",), "a Hub dataset or a folder")
        yield name, in_blocks(_builtin_records(name))
        return
    budget = UnpackingBudget()  # Many small files share one, or each could be a bomb of its own.
    for path in _paths(name):
        if not path.is_dir():
            _refuse_idle(source, ("split",), "a Hub dataset or a folder")
            yield str(path), read_file(path, wanted, budget)
        elif _is_saved_dataset(path):
            from paceline.services.data.readers.hub import read_saved

            yield str(path), read_saved(source, path, MAX_ROW_CHARACTERS, held_out=held_out)
        else:
            for file in files_of_split(source, path, _files_in(path), held_out=held_out):
                yield str(file), read_file(file, wanted, budget)


def _refuse_idle(source: SourceSpec, keys: Sequence[str], needed: str) -> None:
    for key in keys:
        if getattr(source, key) is not None:
            raise BadInput(f"{source.path}: '{key}' has no effect, as this is not {needed}")


def _builtin_records(name: str) -> Records:
    for number, row in enumerate(builtin_rows(name), 1):
        yield f"{name}, row {number}", {"prompt": row.prompt, "answer": row.answer} | row.columns


def _paths(source: str) -> list[Path]:
    if os.path.exists(source):  # noqa: PTH110 - pathlib raises on a name that is too long
        return [Path(source)]
    # A folder that exists is no pattern, even with brackets in its name.
    root = next((folder for folder in Path(source).parents if os.path.isdir(folder)), Path())  # noqa: PTH112
    pattern = str(Path(source).relative_to(root))
    matches = [root / match for match in sorted(glob.glob(pattern, root_dir=root, recursive=True))]  # noqa: PTH207
    if not matches:
        raise BadInput(f"no file matches {source}" if glob.has_magic(pattern) else f"{source} does not exist")
    # `**` matches a folder and its files too, which must not be read twice.
    folders = {folder for match in matches for folder in match.parents}
    return [match for match in matches if match not in folders]


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def _files_in(folder: Path) -> list[Path]:
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207 - it skips hidden files
    paths = (folder / name for name in names if name.lower().endswith(SUFFIXES))
    files = [path for path in paths if path.is_file() and path.name not in _DESCRIPTIONS]
    if saved := next((path.parent for path in files if _is_saved_dataset(path.parent)), None):
        raise BadInput(
            f"{folder} holds the saved dataset {saved.relative_to(folder)}; name that folder itself"
        )
    read = {str(file).removesuffix(".gz") for file in files}
    for name in names:
        packed = folder / name
        is_packed = packed.suffix.lower() in _OTHER_PACKINGS and packed.stem.lower().endswith(TEXT_SUFFIXES)
        if is_packed and str(packed.with_suffix("")) not in read:
            raise BadInput(f"{packed} would be left out, since only gzip is read; unpack it, or move it away")
    if not files:
        raise BadInput(f"{folder} is a folder with no JSON, parquet, CSV or TSV file in it")
    return files
