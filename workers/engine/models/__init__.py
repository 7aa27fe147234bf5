"""A decoder is built on torchtitan or on transformers. Start at `assembly.py`."""
