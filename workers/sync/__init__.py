"""Weights move from the trainer to the rollout engines here, and are verified on arrival."""
