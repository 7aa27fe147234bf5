"""These modules read Hugging Face checkpoints: their files, shapes and vision encoders."""
