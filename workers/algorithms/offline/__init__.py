"""Losses of the algorithms that train on a dataset's completions."""
