"""The rollout service turns prompts into trajectories, on verified weights."""
