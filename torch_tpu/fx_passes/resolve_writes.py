"""Rebuilds a tensor that was assigned to in parts, and each view of it, straight from the values that it ends up with.

A write joins the new values to the old, so a later read would pass through a tensor that holds both, and take the scale
of the larger. After this pass the graph is as if the user had computed each part and joined them once.
"""

from typing import Any

import torch
from torch import Tensor, fx

from torch_tpu.fx_ir.graph import MOVEMENT, aten, call, constant_of, layer_of, op_of, operand, shape_of
from torch_tpu.fx_ir.spelling import Spelling

_POSITION_BITS = 32  # an element's origin is the number of its source, then its flat position there
_KEEP_ALL = (aten.reshape, aten.permute, aten.expand, aten.alias)
_MOST_RUNS = 16  # past this many parts beyond one for each pattern, one shuffle is cheaper than a copy for each


def resolve_writes(graph: fx.Graph) -> None:
    derived = _derived(graph)
    wanted = {_whole(node) for node in derived if any(user not in derived for user in node.users)}
    origins, rebuilt = _Origins(derived), {}
    for node in derived:
        found = origins.trace(node)
        if node in wanted:
            spelling = Spelling(node)
            rebuilt[spelling] = _joined(spelling, origins.sources, found)
    for spelling, result in reversed(rebuilt.items()):
        spelling.finish(result)


def _is_write(node: fx.Node) -> bool:
    """An assignment to a view, a shuffle of old and new values, or a choice between two tensors by position."""
    if op_of(node) is aten.where:
        mask, computed = constant_of(operand(node)), all(constant_of(x) is None for x in _values(node))
        return computed and mask is not None and sum(size > 1 for size in mask.shape) == 1
    if op_of(node) is not aten.cat:
        return False
    old, *new = _values(node)
    shuffles = (user for user in node.users if op_of(user) is aten.index_select and shape_of(user) == shape_of(old))
    return bool(node.meta.get("written")) or (
        len(new) == 1 and not node.kwargs["dim"] and any(map(_only_moves, shuffles))
    )


def _values(node: fx.Node) -> list[Any]:
    """The arguments whose elements the node passes on."""
    if op_of(node) is aten.where:
        return [node.kwargs["self"], node.kwargs["other"]]
    return list(operand(node)) if op_of(node) is aten.cat else [operand(node)]


def _only_moves(node: fx.Node) -> bool:
    if op_of(node) not in (*MOVEMENT, aten.cat, aten.where):
        return False
    values = _values(node)
    fixed = all(x in values or constant_of(x) is not None for x in node.all_input_nodes)
    return fixed and all(isinstance(x, fx.Node) and x.meta["dtype"] == node.meta["dtype"] for x in values)


def _derived(graph: fx.Graph) -> dict[fx.Node, None]:
    """The writes and their views, in order."""
    found: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if _only_moves(node) and (_is_write(node) or (op_of(node) in MOVEMENT and operand(node) in found)):
            found[node] = None
    return found


def _whole(node: fx.Node) -> fx.Node:
    """What to rebuild for a reader of `node`. A shuffle is flat, and its pattern shows in the shape after it."""
    while op_of(node) in _KEEP_ALL and not (op_of(node) is aten.reshape and op_of(operand(node)) is aten.index_select):
        node = operand(node)
    return node


class _Origins:
    """Runs the writes and views on numbered elements. A node's numbers are dropped after their last use."""

    def __init__(self, derived: dict[fx.Node, None]) -> None:
        self.sources: list[fx.Node] = []
        self._uses = {node: sum(user in derived for user in node.users) for node in derived}
        self._known: dict[fx.Node, Tensor] = {}

    def trace(self, node: fx.Node) -> Tensor:
        values = _values(node)
        found = self._known[node] = call(node, lambda x: self._of(x) if x in values else x.meta["value"])
        for x in self._uses.keys() & node.all_input_nodes:
            self._uses[x] -= 1
            if not self._uses[x]:
                del self._known[x]
        return found

    def _of(self, node: fx.Node) -> Tensor:
        if node in self._known:
            return self._known[node]
        source = node
        while op_of(source) is aten.reshape:
            source = operand(source)
        if source not in self.sources:
            self.sources.append(source)
        return _numbered(shape_of(node)) + (self.sources.index(source) << _POSITION_BITS)


def _numbered(shape: tuple[int, ...]) -> Tensor:
    return torch.arange(torch.Size(shape).numel()).view(shape)


def _joined(s: Spelling, sources: list[fx.Node], origins: Tensor) -> fx.Node:
    """A node with these elements: cut along the axis that has the fewest patterns, until each part has one source."""
    numbers, shape = origins >> _POSITION_BITS, tuple(origins.shape)
    first, last = map(int, numbers.aminmax())
    if first == last:
        return _picked(s, sources[first], origins - (first << _POSITION_BITS))
    patterns = {axis: _patterns(numbers, axis) for axis in range(len(shape))}
    count, axis = min((int(each.max()) + 1, axis) for axis, each in patterns.items() if each.any())
    if count > 2 * (last - first + 1) and len(shape) > 1:
        return s.reshape(_joined(s, sources, origins.flatten()), shape)
    lengths = patterns[axis].unique_consecutive(return_counts=True)[1]
    if len(lengths) <= count + _MOST_RUNS:
        parts = [_joined(s, sources, part) for part in origins.split(lengths.tolist(), axis)]
        return s.add(aten.cat.default, "join", shape, tensors=parts, dim=axis)
    order = patterns[axis].argsort(stable=True)
    return _taken(s, _joined(s, sources, origins.index_select(axis, order)), axis, order.argsort(), "shuffle")


def _patterns(numbers: Tensor, axis: int) -> Tensor:
    """For each position on the axis, a number that it shares with those whose sources lie the same way."""
    seen: dict[bytes, int] = {}
    planes = numbers.movedim(axis, 0).int().contiguous().numpy()
    return torch.tensor([seen.setdefault(plane.tobytes(), len(seen)) for plane in planes])


def _picked(s: Spelling, source: fx.Node, positions: Tensor) -> fx.Node:
    """The source's elements at these flat positions, by a slice on each axis where that can be."""
    shape, role = tuple(positions.shape), layer_of(source).key
    if (value := constant_of(source)) is not None:
        return s.constant(value.flatten()[positions])
    if torch.equal(positions.flatten(), _numbered(shape_of(source)).flatten()):
        return s.reshape(source, shape)
    distinct = _without_repeats(positions)
    if distinct.shape != shape:
        return s.add(aten.expand.default, role, shape, self=_picked(s, source, distinct), size=list(shape))
    coordinates = [_without_repeats(each) for each in torch.unravel_index(positions, shape_of(source))]
    long = [[axis for axis, size in enumerate(each.shape) if size > 1] for each in coordinates]
    walked = [axes for axes in long if axes]  # for each axis of the source that is walked, the axes that walk it
    if sorted(walked) != [[axis] for axis, size in enumerate(shape) if size > 1]:
        flat = s.reshape(source, (torch.Size(shape_of(source)).numel(),))
        return s.reshape(_taken(s, flat, 0, positions.flatten(), role), shape)
    for axis, each in enumerate(coordinates):
        source = _taken(s, source, axis, each.flatten(), role)
    dims = sorted(range(len(long)), key=long.__getitem__)
    if walked != sorted(walked):
        source = s.add(aten.permute.default, role, [shape_of(source)[axis] for axis in dims], self=source, dims=dims)
    return s.reshape(source, shape)


def _without_repeats(x: Tensor) -> Tensor:
    """The least tensor that broadcasts to `x`."""
    for axis in range(x.ndim):
        if (x == x.narrow(axis, 0, 1)).all():
            x = x.narrow(axis, 0, 1)
    return x


def _taken(s: Spelling, x: fx.Node, axis: int, index: Tensor, role: str) -> fx.Node:
    shape = list(shape_of(x))
    if torch.equal(index, torch.arange(shape[axis])):
        return x
    shape[axis] = len(index)
    return s.add(aten.index_select.default, role, shape, self=x, dim=axis, index=index)
