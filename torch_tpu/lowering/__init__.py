"""From an ATen graph to an op graph, and from that to commands."""
