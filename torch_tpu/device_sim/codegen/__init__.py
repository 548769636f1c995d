"""Turns kernels written in Python into machine code, with llvmlite."""
