"""A job names users' code as `file.py:function` or `package.module:function`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from paceline.protocol.config.spec import Text

PICKLED = ".pkl"  # Such a file holds the callables that a Python program gave its job.


def _names_a_function(name: str) -> str:
    if not name.rpartition(":")[0]:
        raise ValueError(
            f"name your function as file.py:function or package.module:function, not {name!r:.80}"
        )
    return name


OwnFunction = Annotated[Text, AfterValidator(_names_a_function)]


def is_module_name(place: str) -> bool:
    """`place` is what stands before the colon."""
    return not place.endswith((".py", PICKLED)) and all(part.isidentifier() for part in place.split("."))


def with_place(reference: str, *, file: Callable[[str], str], module: Callable[[str], str] = str) -> str:
    """Renames the file or the module of a function. A built-in name stays as it is."""
    place, colon, name = reference.rpartition(":")
    if not colon:
        return reference
    return f"{module(place) if is_module_name(place) else file(place)}:{name}"


def module_within(folder: Path, module: str) -> str:
    """Returns the module's file if `folder` has it, as Python would find it from there, or else its name."""
    stem = folder.absolute().joinpath(*module.split("."))
    return next(filter(os.path.isfile, (str(stem / "__init__.py"), f"{stem}.py")), module)
