"""Rolls the Python loops that tracing unrolled back into scans, so that a program does not grow with their length."""

from torch_tpu.lowering.rolling.scans import roll_loops

__all__ = ["roll_loops"]
