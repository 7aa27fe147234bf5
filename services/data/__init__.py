"""From files to prompts, in a seeded order."""
