"""The OpenAI-compatible endpoint through which agents call the model."""
