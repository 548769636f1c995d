"""Statistics of tensors, the ranges chosen from them, and the table that holds both."""
