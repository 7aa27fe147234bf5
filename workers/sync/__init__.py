"""Moving weights from the trainer to the samplers, and proving that they arrived."""
