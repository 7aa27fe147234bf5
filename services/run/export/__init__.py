"""A model folder or an adapter, written at the end of a job or from any of its checkpoints."""
