"""The vocabulary of the FX graph, which the frontend, the passes and lowering share."""
