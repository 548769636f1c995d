"""Layer groups, tiles, addresses and commands for an op graph."""
