"""What Hugging Face checkpoints hold: their files, shapes and vision encoders."""
