"""Each loss is an `Objective`. To add one, write it here and name it in `algorithms/registry.py`."""
