from paceline.workers.trainer import Trainer  # noqa: F401
