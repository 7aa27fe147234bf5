"""Which layers each pipeline stage holds."""


def stage_layers(layers: int, stages: int) -> list[range]:
    """Even runs. The first stages get any spare layers, since the last one also computes the head."""
    size, spare = divmod(layers, stages)
    bounds = [stage * size + min(stage, spare) for stage in range(stages + 1)]
    return [range(bounds[stage], bounds[stage + 1]) for stage in range(stages)]
