from paceline.workers.algorithms.losses.value import explained_variance  # noqa: F401
