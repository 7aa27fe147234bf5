"""What a step reports: its samples, its metrics and the warnings that they raise."""
