"""The two failures that reach a user as one message instead of a traceback."""

import difflib
from collections.abc import Iterable

ERROR_FILE = (
    "PACELINE_ERROR_FILE"  # A command that fails also writes its message to the file that this names.
)


class BadInput(Exception):
    """The job, its data, its model or its reward cannot be used as given. Exit status 2."""


class JobFailed(Exception):
    """A job that had started cannot go on. Exit status 1."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Ends an error message about an unknown name with the nearest known one, or else with all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), names, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"known: {', '.join(names) or 'none'}"


def mapping_hint(name: str) -> str:
    return f"name its column with columns: {{{name}: NAME}} in a job's data, or with --column {name}=NAME"
