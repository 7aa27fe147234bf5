"""The run folder: records, checkpoints and the exported model."""
