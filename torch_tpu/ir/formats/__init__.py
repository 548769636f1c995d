"""The IR as files and as text."""
