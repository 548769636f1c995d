"""What users do with a compiled model: calibrate, explain, compare, export and test it."""
