"""The trainer's Triton kernels."""
