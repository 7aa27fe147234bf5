from paceline.workers.rewards.process import load_or_refuse, serve_together  # noqa: F401
