def parity(completion_ids):
    """Half of all samples score, so every group has a signal."""
    return completion_ids[0] % 2
