"""Advantages and losses of the algorithms that train on the policy's own samples."""
