"""A sample's M-RoPE positions follow from where its images and videos lie among its tokens.

Text advances time, height and width together. An image's tokens take their places in its grid, and the next
position lies its longer side further on.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from paceline.protocol.visuals import Visual
from paceline.workers.hf.vision.architectures import VlmArchitecture


class Span(NamedTuple):
    visual: Visual
    places: np.ndarray  # of its placeholders


class TokenPositions(NamedTuple):
    """They describe one run of tokens."""

    spans: list[Span]
    positions: np.ndarray  # [3, N]
    next_position: int  # the position after it

    @classmethod
    def of(
        cls, architecture: VlmArchitecture, ids: np.ndarray, visuals: Iterator[Visual], first: int = 0
    ) -> Self:
        """Takes as many of `visuals` as `ids` have placeholders for."""
        spans, positions, done = _spans(architecture, ids, visuals), np.empty((3, len(ids)), np.int64), 0
        for visual, places in spans if architecture.has_mrope else ():
            time, height, width = visual.grid
            runs = time if architecture.splits_video else 1
            grid = np.indices((time // runs, height, width)).reshape(3, -1)
            grid[0] *= architecture.time_step(visual)
            for run in np.split(places, runs):
                positions[:, done : run[0]] = first + np.arange(run[0] - done)
                first += run[0] - done
                positions[:, run] = first + grid
                first, done = first + max(height, width), run[-1] + 1
        positions[:, done:] = first + np.arange(len(ids) - done)
        return cls(spans, positions, int(first + len(ids) - done))


def sample_positions(
    architecture: VlmArchitecture, ids: Sequence[int], visuals: Sequence[Visual]
) -> TokenPositions:
    remaining = iter(visuals)
    positions = TokenPositions.of(architecture, np.array(ids), remaining)
    require_all_used(remaining)
    return positions


def require_all_used(remaining: Iterator[Visual]) -> None:
    if visual := next(remaining, None):
        raise ValueError(
            f"a sample has no placeholders for the {visual.tokens} features of one {visual.kind}"
        )


def _spans(architecture: VlmArchitecture, ids: np.ndarray, visuals: Iterator[Visual]) -> list[Span]:
    spans, free = [], np.flatnonzero(np.isin(ids, list(architecture.placeholders.values())))
    while len(free):
        if (visual := next(visuals, None)) is None:
            raise ValueError(
                f"a sample has {len(free)} more placeholders than its images and videos have features"
            )
        places, free = np.split(free, [visual.tokens])
        if (count := (ids[places] == architecture.placeholders[visual.kind]).sum()) != visual.tokens:
            raise ValueError(
                f"a sample has {count} placeholders for the {visual.tokens} features of one {visual.kind}"
            )
        spans.append(Span(visual, places))
    return spans
