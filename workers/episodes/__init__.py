"""This package runs the tools and environments of multi-turn rollouts."""
