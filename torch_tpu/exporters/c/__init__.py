"""A program as a folder of C99."""
