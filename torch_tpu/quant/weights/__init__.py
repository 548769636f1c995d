"""Integer weights, and how they are rounded."""

from torch_tpu.quant.weights.integers import Refinement as Refinement  # where pickles from release 0.1 look for it
