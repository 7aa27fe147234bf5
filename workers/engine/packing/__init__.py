"""Samples are packed into micro-batches here, and their results gathered again."""
