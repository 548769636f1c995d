"""Lowering rules, from one node of the float graph to ops. Importing a module registers its rules."""

from torch_tpu.lowering.rules import (  # noqa: F401
    elementwise,
    indexing,
    integer_ops,
    matrix,
    movement,
    pooling,
    quantisers,
    reduction,
    resize,
    scatter,
    steps,
)
from torch_tpu.lowering.rules.registry import RULES, find_rule

__all__ = ["RULES", "find_rule"]
