"""This package places, starts and diagnoses a job's actor groups."""
