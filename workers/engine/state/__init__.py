"""Weights and optimizer state: loading, offloading and saving them."""
