"""The errors that torch_tpu raises."""

import difflib
from collections.abc import Iterable


class TpuError(Exception):
    """The base of every error that torch_tpu raises. Its message names the cause and the remedy."""


class VerifyError(TpuError):
    """An op graph or command list breaks a rule of the device."""


def suggestion(word: object, choices: Iterable[str]) -> str:
    """The closing sentence of an error about a misspelt name."""
    names = list(choices)
    close = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.5)
    listed = f"Choose from {', '.join(map(repr, names[:12]))}{', ...' if len(names) > 12 else ''}."
    return f"Did you mean {close[0]!r}? {listed}" if close else listed
