from paceline.workers.rewards.process import framed, read_message  # noqa: F401
