"""What coordinates: the controller, data, run folders, the control plane and the CLI."""
