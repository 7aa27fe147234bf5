"""Records become checked rows here: prompts, conversations and offline examples."""
