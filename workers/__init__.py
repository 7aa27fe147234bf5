"""What runs inside actors: the engine, algorithms, rollouts, rewards and weight sync."""
