"""Advantages and losses in plain PyTorch, one file per algorithm. `registry` ties them to the job's names."""
