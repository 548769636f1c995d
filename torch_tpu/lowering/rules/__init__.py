"""Lowering rules, from one node of the float graph to ops. Importing a module registers its rules."""

from torch_tpu.lowering.rules import elementwise, matrix, movement, pooling, quantisers, reduction, resize
from torch_tpu.lowering.rules.registry import RULES, find_rule

__all__ = ["RULES", "elementwise", "find_rule", "matrix", "movement", "pooling", "quantisers", "reduction", "resize"]
