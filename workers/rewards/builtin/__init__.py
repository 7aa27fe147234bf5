"""The rewards that a job can name without a file."""
