"""The two executors: the plain reference and the byte-level device."""
