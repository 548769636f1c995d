"""Plans for a target with one RAM: whole layers where they fit, and otherwise bands of rows, written over the input."""

from torch_tpu.lowering.planning.in_place.budget import ROOM, fit_in_place

__all__ = ["ROOM", "fit_in_place"]
