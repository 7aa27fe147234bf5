"""The rollout service, which turns prompts into trajectories on verified weights."""
