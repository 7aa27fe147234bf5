"""Weights and optimizer state are loaded, updated, offloaded and saved here."""
