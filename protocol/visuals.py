"""An image or a video travels beside its group's token ids, as the patches that its processor made."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

Kind = Literal["image", "video"]
CPU_CHUNK_TOKENS = 64  # placeholders that a CPU encodes at once, unless one tile has more


class Thumbnail(NamedTuple):
    """The dashboard shows it beside a prompt. The data may be gone by then, or hold the file within a row."""

    name: str  # a hash of the content
    jpeg: bytes


@dataclass(frozen=True, eq=False)
class Visual:
    kind: Kind
    key: str  # a hash of the pixels
    pixels: np.ndarray  # [pieces, ...] bytes, channel by channel: a quarter of what the model reads
    mean: tuple[float, ...]  # by channel, like the next
    deviation: tuple[float, ...]
    grid: tuple[int, int, int]  # its placeholders in time (or tiles), height and width
    seconds: float = 0.0  # from one step in time to the next
    thumbnail: Thumbnail | None = None

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    @cached_property
    def tiles(self) -> list["Visual"]:
        """Splits it along time, or into its tiles. No vision encoder attends from one to another."""
        count, *sides = self.grid
        return [
            replace(
                self,
                key=f"{hashlib.sha256(pixels.data).hexdigest()} {sides}",
                pixels=pixels,
                grid=(1, sides[0], sides[1]),
            )
            for pixels in np.split(self.pixels, count)
        ]


@dataclass(frozen=True, eq=False)
class GroupVisuals:
    """Each group's visuals lie in the order of their placeholders. A TensorDict leaves this class alone."""

    by_group: tuple[tuple[Visual, ...], ...]
