"""The heads turn hidden states into log-probs, values and losses, without whole logits."""
