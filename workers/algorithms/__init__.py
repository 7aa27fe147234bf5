"""Advantages and losses are plain PyTorch. `registry` maps an algorithm's name to its loss."""
