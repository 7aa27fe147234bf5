"""The thin shells that Ray runs, one class per role."""
