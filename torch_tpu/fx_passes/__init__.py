"""Rewrites of the float ATen graph, one to a file."""
