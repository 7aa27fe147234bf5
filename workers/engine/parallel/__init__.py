"""The engine combines FSDP with tensor, context, pipeline and expert parallelism."""
