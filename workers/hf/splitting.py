"""The engine and the memory estimate share these rules for splitting a model between ranks."""

from collections.abc import Sequence

from paceline.protocol.config.engines import ParallelSpec


def stage_layers(layers: int, stages: int) -> list[range]:
    """The first stages get any spare layers, since the last one also computes the head."""
    size, spare = divmod(layers, stages)
    bounds = [stage * size + min(stage, spare) for stage in range(stages + 1)]
    return [range(bounds[stage], bounds[stage + 1]) for stage in range(stages)]


def uses_fsdp(parallel: ParallelSpec, *, cpu_offload: bool) -> bool:
    return parallel.ranks > 1 or cpu_offload


def reshards(parallel: ParallelSpec, wanted: bool | None) -> bool:
    """Says whether FSDP frees a block's gathered weights between its forward and its backward pass."""
    return parallel.pipeline == 1 if wanted is None else wanted


def fsdp_axis(shape: Sequence[int], ranks: int) -> int:
    """Stacked experts may be fewer than the ranks. FSDP cuts any axis but the first only evenly."""
    return 1 if len(shape) == 3 and shape[0] % ranks != 0 and shape[1] % ranks == 0 else 0
