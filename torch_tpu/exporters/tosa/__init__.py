"""Writes a program as a TOSA flatbuffer."""
