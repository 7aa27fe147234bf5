"""The OpenAI-compatible endpoint through which agents call the model, and the record of those calls."""
