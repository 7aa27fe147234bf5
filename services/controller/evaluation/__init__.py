"""Evaluation on held-out rows, within a training job and as `paceline eval`."""
