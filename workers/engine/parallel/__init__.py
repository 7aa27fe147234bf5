"""FSDP and tensor, context, pipeline and expert parallelism."""
