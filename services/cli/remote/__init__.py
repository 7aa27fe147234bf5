"""The commands that talk to a control plane."""
