"""Episodes of several turns, played by tools, environments or agents."""
