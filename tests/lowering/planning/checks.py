"""What the planning tests ask of a plan."""

import math

import numpy as np

from tests import graphs
from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device
from torch_tpu.ir.commands import Compute, Dma
from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning import plan

EDGE, TINY, MCU = map(Target.preset, ("edge", "tiny", "mcu"))


def assert_correct(executable, tolerance=None):
    """In checked mode the device equals the reference: exactly, or within a share of the largest output."""
    arrays = graphs.random_inputs(executable.graph)
    results = Device(executable).run(arrays, checked=True)
    for found, wanted in zip(results, reference.run(executable.graph, arrays), strict=True):
        if tolerance is None:
            np.testing.assert_array_equal(found, wanted, strict=True)
        else:
            np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(), strict=True)


def checked_plan(graph, target, local=None, **options):
    executable = plan(graph, target.with_local_memory(local) if local else target, **options)
    assert_correct(executable)
    return executable


def computed(executable, op):
    """How many elements of an op's output the commands compute."""
    tiles = (c for c in executable.commands if isinstance(c, Compute) and executable.ops[c.op] is op)
    return sum(math.prod(tile.output.shape) for tile in tiles)


def copies(executable, source, target):
    """The DMA commands from one memory to another."""
    found = (command for command in executable.commands if isinstance(command, Dma))
    return [copy for copy in found if (copy.source.memory, copy.target.memory) == (source, target)]


def activation_traffic(executable):
    """DDR traffic beyond one pass over the constants, the inputs and the outputs."""
    ports = (*executable.graph.inputs, *executable.graph.outputs)
    return executable.stats.ddr_bytes - executable.stats.weight_bytes - sum(port.tensor.nbytes for port in ports)
