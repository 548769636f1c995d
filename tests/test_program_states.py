"""A program with states, or one that writes its arguments, as its user sees it."""

import copy
import dataclasses
import io
import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch

from tests import stateful
from tests.graph_maker import GraphMaker
from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device
from torch_tpu.exporters import golden
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.formats import program_file
from torch_tpu.ir.graph import State
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import DType, TensorType
from torch_tpu.lowering.builder import exact_sum
from torch_tpu.lowering.planning import plan
from torch_tpu.program import Program, load, states_of

EDGE = Target.preset("edge")
SUM = TensorType(DType.I16, 0.5, 0, -32768, 32767)
ONE = np.ones(2, np.float32)


def added(maker, *terms):
    return maker.emit(ops.WeightedSum, terms, maker.tensor((2,), SUM), epilogue=exact_sum([1] * len(terms), 0, SUM))


def running_sum():
    maker = GraphMaker()
    x, old = (maker.input((2,), SUM, "float32") for _ in range(2))
    new = added(maker, x, old)
    graph = maker.finish([new, new])
    outputs = tuple(dataclasses.replace(port, dtype="float32") for port in graph.outputs)
    inputs = graph.inputs[0], dataclasses.replace(graph.inputs[1], name="h")
    states = (State.of("h", np.float32([0, 10])),)
    return Program(plan(dataclasses.replace(graph, inputs=inputs, outputs=outputs, states=states), EDGE))


def test_a_running_sum_goes_on_until_it_is_reset():
    program = running_sum()
    assert [len(ports) for ports in (program.inputs, program.outputs)] == [1, 1]
    assert program.states == (("h", (2,), "float32", 0.5, 0, 0),)
    assert [program(2 * ONE).tolist() for _ in range(3)] == [[2, 12], [4, 14], [6, 16]]
    program.reset()
    assert program(ONE).tolist() == [1, 11]


def test_a_copy_goes_on_by_itself_and_a_file_starts_again():
    program, file = running_sum(), io.BytesIO()
    program(ONE)
    copies = [copy.copy(program), copy.deepcopy(copy.copy(program)), pickle.loads(pickle.dumps(program))]
    assert [each(ONE)[0] for each in (program, *copies)] == [2] * 4
    program.save(file)
    assert load(io.BytesIO(file.getvalue()))(ONE).tolist() == [1, 11]
    assert program_file.unseal(io.BytesIO(file.getvalue()))[0]["version"] == 2
    unused = copy.copy(program)
    unused.reset()
    assert unused(ONE)[0] == 1


def test_threads_take_turns():
    program = running_sum()
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: program(ONE)[0], range(400))) == list(range(1, 401))


@pytest.mark.parametrize("sign", [1, -1])
def test_an_accumulator_warns_once_when_it_saturates(sign):
    program = running_sum()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = [(program(sign * 6000 * ONE), len(caught))[1] for _ in range(5)]
    assert counts == [0, 0, 1, 1, 1] and "state h" in str(caught[0].message) and caught[0].filename == __file__


def test_a_delay_line_that_holds_its_largest_value_does_not_warn(recwarn):
    Program(plan(stateful.delay_line(), EDGE))(np.full((1, 1, 8), 255, np.int32))
    assert not recwarn


@pytest.mark.parametrize("position", [16, -1, 2**30])
def test_a_position_outside_the_cache_is_an_error_that_changes_nothing(position):
    program, row = Program(plan(stateful.cache(), EDGE)), np.full((1, 8), 255, np.int32)
    (name,) = (state.name for state in program.states)
    before = states_of(program).read(name)
    with pytest.raises(TpuError, match="outside the 16"):
        program(row, np.int32([position]))
    assert np.array_equal(states_of(program).read(name), before)
    assert np.array_equal(program(row, np.int32([15])), row)
    assert np.array_equal(states_of(program).read(name)[[15, 2]], [row[0], before[2]])
    (state,) = program.states
    real = (np.stack([row[0], before[2]]) - state.zero_point).astype(np.float32) * np.float32(state.scale)
    assert np.array_equal(states_of(program).read_rows({name: (np.array([15, 2]),)})[name], real)


def test_a_refused_input_leaves_the_state():
    program = running_sum()
    with pytest.raises(TpuError, match="NaN"):
        program(np.float32([5, np.nan]))
    assert program(ONE).tolist() == [1, 11]


def test_an_interrupted_call_asks_for_a_reset(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    program = running_sum()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Device, "step", interrupt)
        program(ONE)
    with pytest.raises(TpuError, match=r"interrupted.*reset"):
        program(ONE)
    program.reset()
    assert program(ONE).tolist() == [1, 11]


@pytest.fixture(scope="module")
def add_in_place():
    maker = GraphMaker()
    x, y = maker.input((2,), SUM, "float32"), maker.input((2,), SUM, "float32")
    graph = maker.finish([x, added(maker, x, y)])
    outputs = tuple(dataclasses.replace(port, dtype="float32") for port in graph.outputs)
    return Program(plan(dataclasses.replace(graph, outputs=outputs, writes=(0,)), EDGE))


@pytest.mark.parametrize("make", [np.float32, torch.tensor, torch.inference_mode()(torch.tensor)])
def test_a_written_argument_is_the_callers_own(add_in_place, make):
    whole = make([1.0, 2.0, 3.0, 4.0])
    assert add_in_place(whole[::2], whole[1::2]).tolist() == [1, 3] and whole.tolist() == [3, 2, 7, 4]


def test_an_argument_that_cannot_be_written_as_eager_would_is_refused(add_in_place):
    x = torch.ones(3)
    for args, message in (((x[:2], x[1:]), "overlaps"), ((x[:1].expand(2), ONE), "expanded")):
        with pytest.raises(TpuError, match=message):
            add_in_place(*args)


@pytest.mark.parametrize("graph", [stateful.delay_line(), stateful.cache()])
def test_states_are_extra_ports_in_onnx(tmp_path, graph):
    session = onnxruntime.InferenceSession(Program(plan(graph, EDGE)).to_onnx(tmp_path / "m.onnx"))
    arrays = graph.first_inputs([np.clip(x, 0, 15) for x in stateful.random_feeds(graph)[0]])
    found = session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays, strict=True)})
    wanted = reference.run(graph, arrays)
    assert np.abs(found[0] - wanted[0]).max() <= 1 and np.array_equal(found[1], wanted[1])


def test_golden_samples_are_one_stream(tmp_path):
    graph = stateful.delay_line()
    golden.write_golden(tmp_path, plan(graph, EDGE), stateful.random_feeds(graph))
    ((state, old, new),) = graph.state_ports
    vectors = [golden.read_vectors(tmp_path, sample) for sample in range(3)]
    olds = [each[old.tensor.name] for each in vectors]
    assert np.array_equal(olds, [state.initial, *(each[new.tensor.name] for each in vectors[:2])])
    assert json.loads((tmp_path / "manifest.json").read_text())["states"] == [{"input": old.name, "output": new.name}]
