"""A search derives a job's layout, and finds what would fit where none does."""
