"""Rollouts of several turns: tools, environments, and the tokens between two turns."""
