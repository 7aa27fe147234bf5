"""The rollout engine on vLLM. All that depends on vLLM's internals is in this folder."""
