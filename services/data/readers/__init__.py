"""The readers of files and datasets, which yield plain records."""
