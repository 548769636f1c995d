"""Writes a program as a TFLite flatbuffer."""
