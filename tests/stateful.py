"""Graphs with states, and the check that a stream of runs follows the reference."""

import dataclasses

import numpy as np

from tests import graphs
from tests.graph_maker import U8, GraphMaker
from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device
from torch_tpu.device_sim.states import StateStore
from torch_tpu.ir.graph import State
from torch_tpu.ir.ops import Scatter
from torch_tpu.ir.tensors import DType, TensorType
from torch_tpu.ir.verify import verify_graph


def below(size):
    return TensorType(DType.I32, 1.0, 0, 0, size - 1)


def scatter(maker, base, at, update, axis):
    return maker.emit(Scatter, (base, at, update), maker.tensor(base.shape, base.type), axis=axis)


def finish(maker, results, pairs, writes=()):
    """`pairs` are each state's old and new tensor. States start as noise."""
    olds = [old for old, _ in pairs]
    ports = {port.tensor: port for port in maker.inputs}
    maker.inputs = [port for port in maker.inputs if port.tensor not in olds] + [ports[old] for old in olds]
    graph = maker.finish([*results, *(new for _, new in pairs)])
    initial = graphs.random_inputs(graph, 99)[len(graph.inputs) - len(olds) :]
    states = tuple(State.of(old.name, value) for old, value in zip(olds, initial, strict=True))
    graph = dataclasses.replace(graph, states=states, writes=writes)
    verify_graph(graph)
    return graph


def delay_line(channels=8, taps=5):
    """A causal convolution of one frame at a time."""
    maker = GraphMaker()
    x, past = maker.input((1, 1, channels)), maker.input((1, taps - 1, channels))
    window = maker.concat([past, x], 1)
    kept = maker.strided(window, (0, 1, 2), (0, 1, 0), (1, 1, 1), past.shape)
    return finish(maker, [maker.conv(window, 4, (taps,), padding=(0,))], [(past, kept)])


def cache(size=16, width=8):
    """Writes a row, and returns the cache's column maxima."""
    maker = GraphMaker()
    row, old = maker.input((1, width)), maker.input((size, width), U8)
    new = scatter(maker, old, maker.input((1,), TensorType.plain(DType.I32)), row, 0)
    return finish(maker, [maker.reduce(new, "max", (0,))], [(old, new)])


def assert_follows_reference(executable, feeds, threads=1):
    """Each feed has the arguments of one run. The device is run both with states as ports and with them inside."""
    graph, device = executable.graph, Device(executable)
    store, states = StateStore(device), graph.first_inputs([])
    for arrays in feeds:
        wanted = reference.run(graph, [*arrays, *states])
        as_ports = device.run([*arrays, *states], checked=True, threads=threads)
        inside = store.run(arrays, threads)[0] + [store.read(state.name) for state in graph.states]
        for found in (as_ports, inside):
            for y, truth in zip(found, wanted, strict=True):
                np.testing.assert_array_equal(y, truth, strict=True)
        states = wanted[len(graph.returned) :]


def random_feeds(graph, runs=3):
    return [graphs.random_inputs(graph, seed)[: len(graph.arguments)] for seed in range(runs)]
