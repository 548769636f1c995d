"""Calibration's check of its own result."""
