"""Integer weights, and how they are rounded."""
