"""Where a row's images and videos stand in its turns, and then among its tokens."""

from collections.abc import Iterable, Iterator

import numpy as np


def expanded(ids: np.ndarray, placeholders: Iterable[int], expansions: Iterator[np.ndarray]) -> np.ndarray:
    """A chat template writes one placeholder for each. It gives way to the next of `expansions`."""
    pieces = np.split(ids, np.flatnonzero(np.isin(ids, list(placeholders))))
    return np.concatenate(
        [pieces[0], *(part for piece in pieces[1:] for part in (next(expansions), piece[1:]))]
    )
