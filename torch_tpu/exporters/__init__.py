"""Writes a program in the formats of other tools."""
