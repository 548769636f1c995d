"""Kernels whose outputs each read a window of pixels: convolutions, matrix products and pools."""
