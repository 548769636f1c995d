"""One command a file. Each imports NumPy and torch only once it runs, so that `--help` answers at once."""
