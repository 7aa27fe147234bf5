"""A model's chat format: how turns are rendered, which tokens stop, and how a sampled reply is read."""
