"""These Triton kernels replace plain PyTorch under `kernels: triton`."""
