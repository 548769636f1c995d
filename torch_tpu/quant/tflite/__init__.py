"""Integers for a target whose arithmetic is TFLite's: only its operators, with its multipliers and tables."""
