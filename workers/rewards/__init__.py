"""Reward functions are built in (see `builtin/`) or loaded from a user's file, and run in a process pool."""
