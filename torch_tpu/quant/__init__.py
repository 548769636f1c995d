"""Calibration, and the choice of scales, precisions and integer weights."""
