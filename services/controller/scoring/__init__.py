"""Rewards, reference log-probs and values are added to sampled groups here."""
