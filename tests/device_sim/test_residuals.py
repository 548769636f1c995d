"""An addition runs inside the convolution before it only where memory ends up as the two commands would leave it."""

import dataclasses

import numpy as np
import pytest

from tests.device_sim.hand_plan import EVERY_PATH, LOCAL, assert_matches_reference, half_up, hand_plan
from tests.graph_maker import I16, U8, GraphMaker
from tests.graphs import random_inputs, resnet
from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device
from torch_tpu.ir.commands import Compute, Dma
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import F32
from torch_tpu.lowering.planning import plan


def joined(executable, isa=None):
    return sum(task.absorbed for task in Device(executable, isa=isa)._route.table.tasks)


def block(kind=U8, seed=0, pixels=150, place="apart", second_row=False):
    """The loads of a convolution and of an addition, the two commands, and a store. The sum is written at `place`."""
    maker = GraphMaker(seed, floats=kind is F32)
    x, shortcut = maker.input((1, pixels, 128), kind), maker.input((1, pixels, 128), kind)
    start = hand_plan(half_up(maker.finish([maker.add(maker.conv(x, 128, (3,)), shortcut)])))
    at, room = next(n for n, c in enumerate(start.commands) if c.op == 1), start.memory_bytes[LOCAL]
    *loads, conv, _ = start.commands[:at]
    _, *more, add, store = start.commands[at:]

    def moved(view):
        return view._replace(offset=view.offset + room)

    loads += [Dma(load.source, moved(load.target), 1) for load in more]
    other = conv.output._replace(strides=(0, 0, conv.output.itemsize)) if second_row else moved(add.inputs[1])
    output = {"apart": moved(add.output), "result": conv.output, "shortcut": other, "input": conv.inputs[0]}[place]
    add = Compute(1, add.origin, (conv.output, other), output, add.parameters + room)
    commands = [*loads, conv, add, Dma(output, store.target, 1)]
    chained = tuple(c._replace(waits=(n - 1,) if n else ()) for n, c in enumerate(commands))
    return dataclasses.replace(start, commands=chained, memory_bytes=(start.memory_bytes[0], 2 * room))


@pytest.mark.parametrize("isa", EVERY_PATH)
@pytest.mark.parametrize("seed", [0, 3])
def test_the_sum_equals_the_reference_on_every_path(seed, isa):
    executable = block(seed=seed)
    assert joined(executable, isa) == 1
    assert_matches_reference(executable, random_inputs(executable.graph), isa=isa, threads=3)


@pytest.mark.parametrize("kind", [U8, I16, F32])
@pytest.mark.parametrize("pixels", [1, 49, 700])
@pytest.mark.parametrize("place", ["apart", "result", "shortcut", "input"])
def test_the_sum_may_overwrite_anything_that_the_convolution_has_done_with(kind, pixels, place):
    executable = block(kind, pixels=pixels, place=place)
    assert joined(executable) == (place != "input")
    tolerance = 2e-6 if kind is F32 else None
    assert_matches_reference(executable, random_inputs(executable.graph), threads=2, tolerance=tolerance)


@pytest.mark.parametrize("seed", range(4))
def test_the_device_owns_the_constants_of_a_joined_sum(seed):
    executable = block(seed=seed)
    device, arrays = Device(executable), random_inputs(executable.graph)
    litter = [np.full(size, 0x55, np.uint8) for size in range(256, 1024, 16) for _ in range(16)]  # over what was freed
    np.testing.assert_array_equal(device.run(arrays)[0], reference.run(executable.graph, arrays)[0])
    assert all((each == 0x55).all() for each in litter)


def test_a_sum_that_reads_other_rows_of_the_result_waits_for_them():
    executable = block(second_row=True)
    device, arrays = Device(executable), random_inputs(executable.graph)
    assert not joined(executable)
    np.testing.assert_array_equal(device.run(arrays, threads=2)[0], device.trace(arrays).outputs[0])


@pytest.mark.parametrize("target", ["edge", "tiny"])
def test_planned_residual_blocks_are_joined(target):
    executable = plan(resnet(size=64, width=64, classes=10), Target.preset(target))
    assert joined(executable, "avx512vnni-emulated")
    for checked in (False, True):
        assert_matches_reference(executable, random_inputs(executable.graph), threads=2, checked=checked)
