"""Changes to the list of ops that keep every result, made before any tensor has a home."""
