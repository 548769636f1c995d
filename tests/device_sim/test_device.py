"""The device as a whole: planned programs, ports, faults, threads and memory."""

import concurrent.futures
import dataclasses
import gc
import multiprocessing
import signal
import tracemalloc
import weakref

import numpy as np
import pytest

from tests.device_sim.hand_plan import assert_matches_reference, half_up, hand_plan
from tests.graph_maker import F16, I16, U8, GraphMaker
from tests.graphs import random_graph, random_inputs, random_target, resnet
from torch_tpu.device_sim import device as device_module
from torch_tpu.device_sim import reference, table
from torch_tpu.device_sim.device import Device
from torch_tpu.ir.commands import Compute, Dma
from torch_tpu.ir.errors import TpuError, VerifyError
from torch_tpu.ir.executable import Placement
from torch_tpu.ir.graph import Graph, Port
from torch_tpu.ir.packing import constant_image
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import BOOL, F32, INDEX, DType, Tensor, TensorType
from torch_tpu.lowering.planning import plan


@pytest.fixture(scope="module")
def network():
    """An executable, its inputs and its right output."""
    graph = resnet(size=64, width=16, classes=10)
    arrays = random_inputs(graph)
    return plan(graph, Target.preset("mcu")), arrays, reference.run(graph, arrays)[0]


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_with_every_launch_shared_among_threads(seed, monkeypatch):
    monkeypatch.setattr(table, "_CYCLES_WORTH_A_PART", 20)
    monkeypatch.setattr(table, "_CYCLES_WORTH_WAKING_A_THREAD", 1)
    graph = random_graph(seed, kinds=["scan", "gather", "strided", "concat", "residual", "reshape", "unary"], length=5)
    executable = plan(graph, random_target(seed))
    for checked in (False, True):
        assert_matches_reference(executable, random_inputs(graph), threads=2 + seed % 4, checked=checked)


@pytest.mark.parametrize("seed", range(6))
def test_any_kernel_may_be_cut_into_more_parts_than_it_has_work(seed, monkeypatch):
    monkeypatch.setattr(table, "_CYCLES_WORTH_A_PART", 1)
    monkeypatch.setattr(table, "_CYCLES_WORTH_WAKING_A_THREAD", 1)
    maker, rng = GraphMaker(seed), np.random.default_rng(seed)
    x = maker.input((*rng.integers(1, [3, 9, 30]).tolist(), (3, 40, 200)[seed % 3]), U8)
    channels = x.shape[-1]
    layers = [maker.conv(x, 70, (3, 3)), maker.conv(x, channels, (3, 3), groups=channels), maker.add(x, x)]
    layers += [maker.norm(x), maker.unary(x), maker.reduce(x, "sum", (1, 2)), maker.matmul(x, x, transposed=True)]
    graph = half_up(maker.finish(layers))
    for threads in (2, 5, 11):
        assert_matches_reference(hand_plan(graph, seed), random_inputs(graph), threads=threads)


@pytest.mark.parametrize("threads", [0, 1, 2, 7, 40])
def test_any_number_of_threads_gives_the_same_bytes(network, threads):
    executable, arrays, expected = network
    device = Device(executable)
    for _ in range(10):
        np.testing.assert_array_equal(device.run(arrays, threads=threads)[0], expected)


def through_ports(kind, dtype, shape, order):
    tensor = Tensor("x", tuple((shape or (1,))[axis] for axis in order), kind)
    port = Port("x", tensor, shape, order, dtype)
    return hand_plan(Graph((port,), (), (port,)))


LAYOUTS = {
    "dense": lambda x: x,
    "channels last": lambda x: np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1),
    "reversed": lambda x: x[::-1, ::-1, ::-1, ::-1],
    "sliced": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "expanded": lambda x: np.broadcast_to(x[:1, :, :, :1], x.shape),
}


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 20])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (U8, "float32"),
        (I16, "float16"),
        (F16, "float32"),
        (F32, "float64"),
        (BOOL, "bool"),
        (INDEX, "int64"),
        (U8, "uint8"),
    ],
)
def test_ports_take_any_layout(kind, dtype, channels):
    if kind is I16:
        kind = dataclasses.replace(kind, scale=tuple(np.linspace(0.001, 0.01, channels)))
    executable = through_ports(kind, dtype, (2, channels, 5, 19), (0, 2, 3, 1))
    device, (dense,) = Device(executable), random_inputs(executable.graph)
    for layout in LAYOUTS.values():
        x = layout(dense)
        (y,) = device.run([x])
        np.testing.assert_array_equal(y, reference.run(executable.graph, [x])[0], strict=True)
        assert y.flags.c_contiguous and not np.shares_memory(x, y)


def test_a_scalar_port():
    assert_matches_reference(through_ports(I16, "int8", (), (0,)), [np.array(-5, np.int8)])


@pytest.mark.parametrize("position", [0, 17, 40_002])
@pytest.mark.parametrize(
    ("kind", "dtype", "bad", "message"),
    [
        (U8, "float32", np.nan, "holds NaN"),
        (U8, "int16", -1, r"outside \[0, 255\]"),
        (INDEX, "int64", 2**32, "outside"),
    ],
)
def test_a_bad_input_is_refused_and_leaves_the_device_usable(kind, dtype, bad, message, position):
    device, x = Device(through_ports(kind, dtype, (40_003,), (0,))), np.zeros(40_004, dtype)
    x[-1] = bad
    x[position] = bad
    with pytest.raises(TpuError, match=message):
        device.run([x[:-1]], threads=2)
    x[position] = 0
    assert not device.run([x[:-1]], threads=2)[0].any()


@pytest.mark.parametrize("arrays", [[], [np.zeros(5, np.float32)], [np.zeros(4)], [[0.0] * 4], [np.zeros(4, ">f4")]])
def test_arrays_that_do_not_fit_the_ports_are_refused(arrays):
    with pytest.raises(TpuError, match="Pass"):
        Device(through_ports(F32, "float32", (4,), (0,))).run(arrays)


@pytest.mark.parametrize("index", [-1, 9, 2**31 - 1])
def test_an_index_outside_the_table_names_the_layer(index):
    maker = GraphMaker()
    graph = maker.finish([maker.gather(maker.constant((9, 8)), maker.input((3,), INDEX))])
    with pytest.raises(TpuError, match=f"{graph.ops[0].name}: an index is outside the table's 9 rows"):
        Device(plan(graph, Target.preset("tiny"))).run([np.array([0, index, 8], np.int32)])


def one_layer():
    maker = GraphMaker()
    graph = maker.finish([maker.conv(maker.input((4, 32)), 16, kind=F32)])
    return hand_plan(graph), random_inputs(graph)


def changed(executable, index, command):
    commands = executable.commands
    return dataclasses.replace(executable, commands=(*commands[:index], command, *commands[index + 1 :]))


def test_every_byte_of_the_constant_image_counts():
    executable, arrays = one_layer()
    image, (expected,) = constant_image(executable), Device(executable).run(arrays)
    np.testing.assert_array_equal(Device(executable, constants=image).run(arrays)[0], expected)
    for index in [*range(4, 128, 8), *range(131, 192, 4), *range(192, len(image), 7)]:
        damaged = image.copy()
        damaged[index] ^= 0x10
        assert (Device(executable, constants=damaged).run(arrays)[0] != expected).any(), index
    with pytest.raises(TpuError, match="does not fit"):
        Device(executable, constants=image[1:])


def test_a_wrong_copy_changes_the_answer_and_fails_the_checked_mode():
    executable, arrays = one_layer()
    load = executable.commands[0]
    short = Dma(load.source._replace(shape=(3, 32)), load.target._replace(shape=(3, 32)), 0)
    device = Device(changed(executable, 0, short))
    assert (device.run(arrays)[0] != Device(executable).run(arrays)[0]).any()
    with pytest.raises(VerifyError):
        device.run(arrays, checked=True)


@pytest.mark.parametrize("change", [{"offset": 10**9}, {"offset": -16}, {"memory": 0, "offset": 0}])
def test_a_copy_outside_its_memory_or_into_the_constants_never_runs(change):
    executable, _ = one_layer()
    load = executable.commands[0]
    with pytest.raises(VerifyError):
        Device(changed(executable, 0, load._replace(target=load.target._replace(**change))))


def test_the_checked_mode_poisons_a_placement_that_dies_too_soon(monkeypatch):
    monkeypatch.setattr(device_module.hazards, "check", lambda executable: None)
    executable, arrays = one_layer()
    expected, buffer = Device(executable).run(arrays)[0], executable.commands[0].target

    def run(*lifetimes):
        placements = tuple(Placement("x", 1, buffer.offset, 128, 0, last) for last in lifetimes)
        return Device(dataclasses.replace(executable, placements=placements)).run(arrays, checked=True)[0]

    assert (run(1) != expected).any()
    np.testing.assert_array_equal(run(2), expected)
    np.testing.assert_array_equal(run(1, 2), expected)


def test_a_trace_holds_the_final_memory_and_a_time_for_each_command(network):
    executable, arrays, expected = network
    trace = Device(executable).trace(arrays, threads=2)
    np.testing.assert_array_equal(trace.outputs[0], expected)
    np.testing.assert_array_equal(trace.ddr[: executable.constant_bytes], constant_image(executable))
    assert len(trace.ddr) == executable.memory_bytes[0]
    assert trace.ddr[executable.output_addresses[0] :][: expected.nbytes].tobytes() == expected.tobytes()
    assert all(t > 0 for t, c in zip(trace.seconds, executable.commands, strict=True) if isinstance(c, Compute))


def test_concurrent_calls_keep_apart(network):
    device, inputs = Device(network[0]), [random_inputs(network[0].graph, seed) for seed in range(6)]
    expected = [device.run(arrays)[0] for arrays in inputs]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda arrays: device.run(arrays, threads=3)[0], inputs * 10))
    np.testing.assert_array_equal(found, expected * 10)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_old_kernels_and_compiles_new_ones(network):
    executable, arrays, expected = network
    device = Device(executable)
    device.run(arrays, threads=2)

    def child():
        np.testing.assert_array_equal(device.run(arrays, threads=2)[0], expected)
        unusual = through_ports(TensorType.plain(DType.I64), "int16", (3,), (0,))
        assert_matches_reference(unusual, [np.array([1, -2, 3], np.int16)])

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_an_interrupt_in_the_middle_of_a_call_leaves_the_device_usable(network, monkeypatch):
    monkeypatch.setattr(device_module, "_CYCLES_BETWEEN_SIGNALS", 1)
    executable, arrays, expected = network
    device, previous = Device(executable), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.linspace(1e-4, 2e-3, 20):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    device.run(arrays, threads=3)
            np.testing.assert_array_equal(device.run(arrays, threads=3)[0], expected)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_devices_share_constants_and_give_all_memory_back():
    executables = []
    for batch in (2, 3):
        maker = GraphMaker()
        executables.append(plan(maker.finish([maker.conv(maker.input((batch, 1024)), 2048)]), Target.preset("edge")))
    arrays, weights = random_inputs(executables[0].graph), executables[0].constant_bytes
    for executable in executables:
        Device(executable)
    tracemalloc.start()
    try:
        first = Device(executables[0])
        alone = tracemalloc.get_traced_memory()[0]
        second = Device(executables[1])
        assert tracemalloc.get_traced_memory()[0] - alone < weights / 10 < alone
        first.run(arrays, threads=2)
        before = tracemalloc.get_traced_memory()[0]
        for _ in range(300):
            first.run(arrays, threads=2)
        assert tracemalloc.get_traced_memory()[0] - before < 20_000
        dropped = weakref.ref(first)
        del first, second
        gc.collect()
        assert dropped() is None and tracemalloc.get_traced_memory()[0] < weights / 10
    finally:
        tracemalloc.stop()
