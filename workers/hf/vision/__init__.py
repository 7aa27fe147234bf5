"""Images and video on their way into a language model, for the engine and the transformers sampler alike."""
