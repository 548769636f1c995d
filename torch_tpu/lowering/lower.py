"""Walks a float FX graph and applies the rules."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.formulas import FORMULAS
from torch_tpu.fx_ir.graph import MOVEMENT, aten, inputs_of, layer_of, op_name, op_of, outputs_of, shape_of
from torch_tpu.fx_ir.observed import channel_axis
from torch_tpu.ir.float_graph import FloatGraph, Origin
from torch_tpu.ir.graph import Graph, Port, Scan
from torch_tpu.ir.ops import Op
from torch_tpu.ir.tensors import BOOL, F32, DType, Tensor, TensorType
from torch_tpu.lowering import exact, integers
from torch_tpu.lowering.builder import (
    MOST_INDEX,
    Builder,
    Known,
    Unsupported,
    Value,
    channels_last,
    integer_type,
    natural,
    physical,
)
from torch_tpu.lowering.rolling import roll_loops
from torch_tpu.lowering.rules import RULES, find_rule

# What the tracer must leave whole.
KEPT = frozenset((*RULES, *FORMULAS, aten.batch_norm)) - {aten.where}

_INDEX = integer_type(-MOST_INDEX, MOST_INDEX)
_TYPES = {
    torch.float32: F32,
    torch.bool: BOOL,
    torch.uint8: TensorType.plain(DType.U8),
    torch.int8: integer_type(-128, 127),
    torch.int16: integer_type(-32768, 32767),
    torch.int32: _INDEX,
    torch.int64: _INDEX,
}
# These need no calibration entry of their own.
_COPYING = (*MOVEMENT, aten.index, aten.gather, aten.index_copy, aten.index_put, aten.scatter)
_SPATIAL = ("convolution", "pool", "upsample")


class Lowered(NamedTuple):
    """A graph is given only if no node was refused."""

    graph: FloatGraph | None
    refused: dict[fx.Node, str]


def lower(graph: fx.Graph) -> Lowered:
    builder, refused = Builder(), dict[fx.Node, str]()
    inputs = [_input(builder, node, _input_order(node)) for node in inputs_of(graph)]
    outputs = _lower_nodes(builder, graph, inputs, refused)
    if refused or None in inputs or None in outputs:
        return Lowered(None, refused)
    ports = _ports(inputs_of(graph), inputs), _ports(outputs_of(graph), [builder.value(y) for y in outputs])
    rolled = roll_loops(live(builder.emitted, ports[1]), ports[1], builder.notes)
    return Lowered(FloatGraph(Graph(ports[0], live(rolled, ports[1]), ports[1]), builder.notes), {})


def storable(node: fx.Node) -> bool:
    """Whether the device can hold the node's tensor."""
    return node.meta.get("dtype") in _TYPES and len(shape_of(node)) <= 8 and 0 not in shape_of(node)


def live(ops: Sequence[Op], outputs: Sequence[Port]) -> tuple[Op, ...]:
    """The ops that the outputs depend on."""
    needed, kept = {port.tensor for port in outputs}, []
    for op in reversed(ops):
        if needed.intersection(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return tuple(reversed(kept))


def _ports(nodes: Sequence[fx.Node], values: Sequence[Any]) -> tuple[Port, ...]:
    dtypes = (str(node.meta["dtype"]).removeprefix("torch.") for node in nodes)
    return tuple(
        Port(x.tensor.name, x.tensor, x.shape, x.order, dtype) for x, dtype in zip(values, dtypes, strict=True)
    )


def _input_order(node: fx.Node) -> tuple[int, ...]:
    """Channels last if the input reaches a convolution or its like with its rank unchanged."""
    rank, pending, seen = len(shape_of(node)), [node], set[fx.Node]()
    while pending and len(seen) < 64:
        for user in pending.pop(0).users:
            if user.op == "call_function" and any(word in op_name(user.target) for word in _SPATIAL) and rank > 2:
                return channels_last(rank, rank - 2)
            if user not in seen and len(user.meta.get("shape", ())) == rank and op_of(user) is not aten.permute:
                seen.add(user)
                pending.append(user)
    return natural(rank)


def _input(b: Builder, node: fx.Node, order: tuple[int, ...], kind: TensorType | None = None) -> Value | None:
    """A stand-in for a tensor that comes from outside, or None if the device cannot hold it."""
    if not storable(node):
        return None
    b.start(layer_of(node), shape_of(node), True)
    tensor = b.tensor(physical(shape_of(node), order), kind or _TYPES[node.meta["dtype"]])
    return _noted(b, node, Value(tensor, order, shape_of(node)))


def _noted(b: Builder, node: fx.Node, value: Value) -> Value:
    layer = layer_of(node)
    assert value.shape == shape_of(node), f"{layer}: lowered to {value.shape} in place of {shape_of(node)}"
    if value.tensor not in b.notes.origins or b.notes.origins[value.tensor].order is None:
        b.notes.origins[value.tensor] = Origin(layer, value.order, op_of(node) not in _COPYING)
    return replace(value, key=layer.key, channel_axis=channel_axis(node))


def _known(node: fx.Node) -> Known:
    steps = node.meta.get("steps")
    return Known(node.meta["value"].resolve_neg().numpy(), None if steps is None else steps.numpy())


def _lower_nodes(b: Builder, graph: fx.Graph, inputs: Sequence[Any], refused: dict[fx.Node, str]) -> list[Any]:
    values: dict[fx.Node, Any] = dict(zip(inputs_of(graph), inputs, strict=True))
    for node in graph.nodes:
        if node.op == "get_attr":
            values[node] = _known(node) if node.meta.get("dtype") in (*_TYPES, torch.float64) else None
        elif node.op == "call_function" and node.target is not operator.getitem:
            parts = {user.args[1]: user for user in node.users if user.target is operator.getitem}
            results: dict[Any, fx.Node] = parts or {0: node}
            first = len(b.emitted)
            try:
                lowered = _lower_node(b, node, results, values)
                values.update({part: _noted(b, part, lowered[index]) for index, part in results.items()})
                b.notes.exact.update(op.output for op in b.emitted[first:] if node.meta.get("exact"))
                b.notes.from_ids.update(op.output for op in b.emitted[first:] if node.meta.get("from_ids"))
            except Unsupported as reason:
                refused[node] = f"{op_name(node.target).removeprefix('fused_')} {reason}"
                for part in results.values():
                    values[part] = _input(b, part, natural(len(part.meta.get("shape", ()))))
    return [values[node] if storable(node) else None for node in outputs_of(graph)]


def _lower_node(b: Builder, node: fx.Node, results: dict[int, fx.Node], values: dict[fx.Node, Any]) -> list[Value]:
    fused = node.target if isinstance(node.target, composites.Fused) else None
    target = fused.op if fused else node.target
    rule = find_rule(target)
    if rule is None and target is not composites.scan:
        raise Unsupported(
            "of two tensors is not supported"
            if op_of(node) in FORMULAS and len(node.all_input_nodes) > 1
            else "is not supported"
        )
    for tensor in (*node.all_input_nodes, *results.values()):
        if (values.get(tensor) is None) if tensor in values else not storable(tensor):
            shape, dtype = tensor.meta.get("shape", ()), tensor.meta.get("dtype")
            raise Unsupported(f"on a {dtype} tensor of {len(shape)} axes is not supported")
    args: dict[str, Any] = dict(fx.node.map_arg(node.kwargs, values.__getitem__))  # type: ignore[arg-type]
    if rule is None:
        return _scan(b, node, **args)
    if set(results) != {0}:
        raise Unsupported("with return_indices is not supported")
    dtype = results[0].meta["dtype"]
    b.start(layer_of(node), shape_of(results[0]), dtype == torch.float32)
    if isinstance(target, composites.Pointwise):
        args["steps"] = target.steps
    twin = exact.twin(b, partial(rule.apply, b, target), target, fused, args)
    if isinstance(twin, Value):
        y = twin
    else:
        y = rule.apply(b, target, args)
        if fused:
            scale, shift = (1.0, 0.0) if fused.scale is None or fused.shift is None else (fused.scale, fused.shift)
            y = b.finish(y, scale, shift, fused.axis, fused.clamp)
        y = replace(y, exact=twin) if twin or fused else y
    return [y if y.is_float else _in_range(b, y, dtype)]


def _in_range(b: Builder, y: Value, dtype: torch.dtype) -> Value:
    """An integer result as eager would have it: wrapped, if it may overflow its dtype."""
    if dtype == torch.bool:
        return y if y.tensor.type == BOOL else integers.compare(b, "ne", y, 0)
    (low, high), limits = integers.interval(y), torch.iinfo(dtype)
    return y if limits.min <= low and high <= limits.max else integers.wrapped(b, y, (limits.min, limits.max))


def _scan(b: Builder, node: fx.Node, states: Any, sequences: Any, body: Any, reverse: bool) -> list[Value]:
    b.start(layer_of(node), (), True)
    operands = [b.value(x, natural(len(x.shape))) for x in (*states, *sequences)]
    if not all(x.is_float and len(x.shape) > (index >= len(states)) for index, x in enumerate(operands)):
        raise Unsupported("over scalars or integers is not supported")
    inner, refused = Builder(b.notes, b.names), dict[fx.Node, str]()
    inputs = [_input(inner, x, natural(len(shape_of(x)))) for x in inputs_of(body.graph)]
    outputs = _lower_nodes(inner, body.graph, inputs, refused)
    if refused or None in outputs or any(isinstance(op, Scan) for op in inner.emitted):
        raise Unsupported(f"has a body that cannot run on the device: {', '.join(refused.values())}")
    outputs = [inner.value(y, natural(len(y.shape))) for y in outputs]
    ports = _ports(inputs_of(body.graph), inputs), _ports(outputs_of(body.graph), outputs)
    steps = operands[-1].shape[0]
    shapes = [y.tensor.shape if index < len(states) else (steps, *y.tensor.shape) for index, y in enumerate(outputs)]
    tensors: list[Tensor] = [b.tensor(shape, F32) for shape in shapes]
    op = Scan(body=Graph(ports[0], live(inner.emitted, ports[1]), ports[1]), carries=len(states), reverse=reverse)
    b.emitted.append(
        replace(
            op,
            name=tensors[0].name,
            source=b.layer.source,
            inputs=tuple(x.tensor for x in operands),
            outputs=tuple(tensors),
        )
    )
    logical = [y.shape if index < len(states) else (steps, *y.shape) for index, y in enumerate(outputs)]
    return [
        b.reshape(Value(y, natural(len(y.shape)), y.shape), shape) for y, shape in zip(tensors, logical, strict=True)
    ]
