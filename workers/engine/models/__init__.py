"""The decoders, on torchtitan or transformers, and their layers."""
