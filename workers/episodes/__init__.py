"""This package runs the agents, tools and environments of multi-turn rollouts."""
