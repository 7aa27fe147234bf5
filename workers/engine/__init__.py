"""The training engine runs a causal language model, on torchtitan or transformers, as plain SPMD PyTorch."""
