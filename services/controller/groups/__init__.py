"""Placing, starting and diagnosing a job's actor groups."""
