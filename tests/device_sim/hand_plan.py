"""A naive planner for graphs of compute ops, which cuts random tiles and lays them out with random gaps."""

import itertools
import math

import numpy as np

from torch_tpu.device_sim import reference
from torch_tpu.device_sim.codegen.isa import EMULATED, PATHS, native_paths
from torch_tpu.device_sim.device import Device
from torch_tpu.ir.commands import DDR, Compute, Dma, View
from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.executable import Constant, Executable, Stats
from torch_tpu.ir.packing import parameter_layout
from torch_tpu.ir.target import Target

LOCAL = 1
EVERY_PATH = [name if name in native_paths() else name + EMULATED for name in PATHS]


class _Bump:
    def __init__(self):
        self.end = self.peak = 0

    def take(self, nbytes):
        start = -(-self.end // 16) * 16
        self.end = start + nbytes
        self.peak = max(self.peak, self.end)
        return start


def _strides(shape, itemsize):
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _tiles(op, rng):
    layout, axes = parameter_layout(op), []
    for axis, size in enumerate(op.output.shape):
        block = layout.block if axis == layout.axis else 1
        cuts = range(block, size, block) if rng and axis not in op.whole_axes and rng.random() < 0.4 else ()
        axes.append(list(itertools.pairwise([0, *([int(rng.choice(cuts))] if cuts else []), size])))
    return itertools.product(*axes)


def hand_plan(graph, seed=None):
    """Without a seed, each op is one dense tile. Every command waits for the one before."""
    rng, ddr, local = None if seed is None else np.random.default_rng(seed), _Bump(), _Bump()
    tensors = dict.fromkeys([p.tensor for p in graph.inputs] + [x for op in graph.ops for x in (*op.inputs, op.output)])
    sizes = {op: parameter_layout(op).nbytes for op in graph.ops} | {x: x.nbytes for x in tensors if x.data is not None}
    constants = tuple(Constant(ddr.take(nbytes), nbytes, content) for content, nbytes in sizes.items() if nbytes)
    constant_bytes = ddr.take(0)
    address = {c.content: c.offset for c in constants} | {x: ddr.take(x.nbytes) for x in tensors if x.data is None}
    commands = []

    def add(command):
        commands.append(command._replace(waits=(len(commands) - 1,) if commands else ()))

    def views(tensor, box):
        shape, size = tuple(high - low for low, high in box), tensor.dtype.itemsize
        dense = _strides(tensor.shape, size)
        room = [n + int(rng.random() < 0.25) * int(rng.integers(1, 4)) if rng else n for n in shape]
        offset = address[tensor] + sum(low * stride for (low, _), stride in zip(box, dense, strict=True))
        inner = View(LOCAL, local.take(size * math.prod(room)), shape, _strides(room, size), size)
        return View(DDR, offset, shape, dense, size), inner

    for index, op in enumerate(graph.ops):
        for tile in _tiles(op, rng):
            local.end, (low, high) = 0, parameter_layout(op).span(tile)
            loads = [views(x, op.window(i, tile)) for i, x in enumerate(op.inputs)]
            stored, result = views(op.output, tile)
            parameters, run = local.take(high - low), ((high - low,), (1,), 1)
            for outer, inner in loads:
                add(Dma(outer, inner, index))
            if high > low:
                add(Dma(View(DDR, address[op] + low, *run), View(LOCAL, parameters, *run), index))
            add(Compute(index, tuple(low for low, _ in tile), tuple(inner for _, inner in loads), result, parameters))
            add(Dma(result, stored, index))
    inputs, outputs = (tuple(address[port.tensor] for port in ports) for ports in (graph.inputs, graph.outputs))
    memory = constants, constant_bytes, (ddr.peak, local.peak), inputs, outputs
    return Executable(graph, Target.preset("large"), graph.ops, tuple(commands), *memory, (), (), Stats(*[0] * 10))


def half_up(graph):
    """One rounding keeps the number of kernels small; the epilogue's own tests cover the others."""
    for op in graph.ops:
        if isinstance(op.epilogue, Requant):
            object.__setattr__(op.epilogue, "rounding", "half_up")
    return graph


def assert_matches_reference(executable, arrays, *, isa=None, threads=1, checked=True, tolerance=None):
    """Exactly, unless a `tolerance` is given as a share of the largest finite output."""
    results = Device(executable, isa=isa).run(arrays, threads=threads, checked=checked)
    for found, wanted in zip(results, reference.run(executable.graph, arrays), strict=True):
        assert found.flags.c_contiguous
        if tolerance is None:
            np.testing.assert_array_equal(found, wanted, strict=True)
        else:
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * largest, strict=True)
