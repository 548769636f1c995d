"""Plans an op graph for a target: layer groups, tiles, addresses and commands."""

from torch_tpu.lowering.planning.pipeline import plan

__all__ = ["plan"]
