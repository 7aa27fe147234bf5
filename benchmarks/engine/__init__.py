"""Parts of the training engine, each beside its peers in one process."""
