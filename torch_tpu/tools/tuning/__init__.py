"""Tools that win accuracy back: refined weights, and the search for precisions."""
