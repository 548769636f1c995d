"""Similarity, dumps, profiles and reports."""
