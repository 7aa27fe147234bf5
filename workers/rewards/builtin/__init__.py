"""A job can name these rewards without a file. To add one, write it here and list it in `registry.py`."""
