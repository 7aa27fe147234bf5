"""Calling the control plane."""
