"""The verifier of op graphs. A graph that passes cannot overflow, and every executor gives it one meaning."""

import numpy as np

from torch_tpu.ir.epilogue import ROUNDINGS, TOTAL_BITS, Affine, Requant
from torch_tpu.ir.errors import VerifyError
from torch_tpu.ir.graph import MAX_OPS, PORT_DTYPES, Graph, Port, Scan, State
from torch_tpu.ir.ops import Conv, Op, Rules, Softmax
from torch_tpu.ir.tensors import MAX_ELEMENTS, MAX_RANK, DType, Tensor


def verify_graph(graph: Graph) -> None:
    """Raises `VerifyError`, naming the op and the rule, at the first rule that is broken."""
    _demand("the graph", iter([(len(graph.ops) <= MAX_OPS, f"there are at most {MAX_OPS:,} ops")]))
    defined: set[Tensor] = set()
    for port in graph.inputs:
        _demand(f"input {port.name}", _port_rules(port, port.tensor not in defined and port.tensor.data is None))
        defined.add(port.tensor)
    for op in graph.ops:
        _demand(f"{op.name} ({op.kind})", _op_rules(op, defined))
        if isinstance(op, Scan):
            verify_graph(op.body)
        defined.update(op.outputs)
    for port in graph.outputs:
        _demand(f"output {port.name}", _port_rules(port, port.tensor in defined or port.tensor.data is not None))
    _demand("the graph", _pairing_rules(graph))
    for state, old, new in graph.state_ports:
        _demand(f"state {state.name}", _state_rules(state, old, new))


def _demand(subject: str, rules: Rules) -> None:
    for holds, rule in rules:
        if not holds:
            raise VerifyError(f"{subject} breaks the rule that {rule}. Compile the program again from its model.")


def _tensor_rules(tensor: Tensor, weight: bool = False) -> Rules:
    shape, kind, (low, high) = tensor.shape, tensor.type, tensor.dtype.limits
    yield 0 < len(shape) <= MAX_RANK and min(shape) > 0, f"a tensor has 1 to {MAX_RANK} axes, none empty"
    yield tensor.size <= MAX_ELEMENTS, f"a tensor has at most {MAX_ELEMENTS:,} elements"
    yield weight or kind.dtype not in (DType.I4, DType.I8), "only weights are I4 or I8"
    yield low <= kind.qmin <= kind.qmax <= high and low <= kind.zero_point <= high, "a range fits its storage"
    channels = shape[0 if weight else -1]
    yield not isinstance(kind.scale, tuple) or len(kind.scale) == channels, "each channel has one scale"
    yield kind.has_sound_scales, "scales are finite and positive"
    if (data := tensor.data) is not None:
        yield data.shape == shape and data.dtype == kind.dtype.numpy, "a constant's data fits its type"
        extremes = () if kind.dtype.is_float else tensor.extremes
        yield all(kind.qmin <= x <= kind.qmax for x in extremes), "a constant is in its range"


def _port_rules(port: Port, connected: bool) -> Rules:
    shape = port.shape or (1,)
    yield connected, "a port has its tensor"
    yield from _tensor_rules(port.tensor)
    yield port.dtype in PORT_DTYPES and (port.is_float or not port.tensor.dtype.is_float), "the port's dtype fits"
    yield sorted(port.order) == list(range(len(shape))), "order is a permutation"
    yield tuple(shape[axis] for axis in port.order) == port.tensor.shape, "the port's shape fits its tensor"


def _pairing_rules(graph: Graph) -> Rules:
    states, writes = graph.states, graph.writes
    yield len(states) <= min(len(graph.inputs), len(graph.outputs) - len(writes)), "states and writes have their ports"
    yield len({state.name for state in states}) == len(states), "each state has a name of its own"
    yield len(set(writes) & set(range(len(graph.arguments)))) == len(writes), "an argument is written at most once"
    for index, new in zip(writes, graph.returned[len(graph.results) :], strict=True):
        yield graph.inputs[index].shape == new.shape, "a written argument keeps its shape"


def _state_rules(state: State, old: Port, new: Port) -> Rules:
    initial, kind = state.initial, old.tensor.type
    yield (old.shape, old.order, old.dtype) == (new.shape, new.order, new.dtype), "both ports are alike"
    yield kind == new.tensor.type, "it has one type on both sides"
    yield initial.shape in (old.shape, (1,)), "its initial value has its shape"
    yield initial.dtype == (np.float32 if old.is_float else np.int64), "its initial value has its dtype"
    if old.is_float:
        yield kind.dtype.is_float or not np.isnan(initial).any(), "an integer does not start as NaN"
    else:
        yield kind.qmin <= initial.min() and initial.max() <= kind.qmax, "its initial value is in its range"


def _op_rules(op: Op, defined: set[Tensor]) -> Rules:
    yield op.arity[0] <= len(op.inputs) <= op.arity[1], "it has the right number of inputs"
    yield len(op.outputs) == 1 or (isinstance(op, Scan) and bool(op.outputs)), "it has the right number of outputs"
    yield all(x in defined or x.data is not None for x in op.inputs), "inputs are computed before use"
    yield all(y not in defined and y.data is None for y in op.outputs), "a tensor is computed once"
    for tensor in (*op.inputs, *op.outputs):
        yield from () if tensor in defined else _tensor_rules(tensor)
    if isinstance(op, Conv):
        yield from _tensor_rules(op.weight, weight=True)
    yield from op.rules()
    yield (op.epilogue is not None) == (op.terms > 0), "exactly the arithmetic ops have an epilogue"
    if op.epilogue is not None:
        values = op.inputs[:1] if isinstance(op, Softmax) else op.inputs
        floats = isinstance(op.epilogue, Affine)
        yield all(x.dtype.is_float == floats for x in values), "floats are scaled, and integers requantised"
        yield from (
            _affine_rules(op, op.epilogue) if isinstance(op.epilogue, Affine) else _requant_rules(op, op.epilogue)
        )
        yield op.epilogue.clamp[0] <= op.epilogue.clamp[1], "the clamp's bounds are in order"


def _array_rules(op: Op, rows: np.ndarray, *vectors: np.ndarray) -> Rules:
    yield rows.shape in ((op.terms, 1), (op.terms, op.output.shape[-1])), "each term and channel has a factor"
    yield all(vector.shape == rows.shape[1:] for vector in vectors), "the epilogue's arrays agree"


def _affine_rules(op: Op, affine: Affine) -> Rules:
    yield from _array_rules(op, affine.scale, affine.shift)
    yield affine.scale.dtype == affine.shift.dtype == np.float32, "factors are f32"
    yield op.output.dtype.is_float, "a float op gives a float"


def _requant_rules(op: Op, requant: Requant) -> Rules:
    out, (low, high) = op.output.type, requant.clamp
    yield from _array_rules(op, requant.multiplier, requant.offset, requant.rshift)
    yield requant.multiplier.dtype == requant.rshift.dtype == np.int32, "multiplier and rshift are i32"
    yield requant.offset.dtype == np.int64 and requant.rounding in ROUNDINGS, "the offset is i64, the rounding known"
    least, most = (-64, 126) if out.dtype.is_float else (0, TOTAL_BITS)
    yield least <= requant.rshift.min() and requant.rshift.max() <= most, f"rshift is {least} to {most}"
    if not out.dtype.is_float:
        yield out.qmin <= low <= high <= out.qmax and low % 1 == high % 1 == 0, "the clamp is in the output's range"
    bounds = [np.asarray(bound, np.float64) for bound in op.term_bounds()]
    yield all(bound.max() < 2.0**TOTAL_BITS for bound in bounds), "no term can overflow"
    products = (bound * np.abs(row, dtype=np.float64) for bound, row in zip(bounds, requant.multiplier, strict=True))
    total = sum(products, np.abs(requant.offset, dtype=np.float64))
    yield total.max() < 2.0**TOTAL_BITS, "the requantised sum cannot overflow"
