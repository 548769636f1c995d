"""Rewrites of the float ATen graph, one to a file. Each changes the graph in place and keeps what it computes."""
