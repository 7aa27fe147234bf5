from paceline.workers.algorithms.advantages import has_signal  # noqa: F401
