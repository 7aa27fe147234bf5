"""Whole jobs and commands, run as users run them, beside their peers."""
