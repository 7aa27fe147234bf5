from paceline.workers.algorithms.advantages import sample_advantages, set_advantages  # noqa: F401
