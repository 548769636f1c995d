"""Records the ATen ops of one real run as a float graph.

In inference mode the dispatcher shows composite ops whole, so the tracer chooses what to break up. Running on the real
tensors costs one eager call, far less than exporting with fake ones. A *sketch*, for one more shape of code that has
been traced before, costs less again.
"""

import operator
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from torch_tpu.frontend.aliases import Alias, Storage
from torch_tpu.frontend.decompositions import DECOMPOSITIONS
from torch_tpu.frontend.naming import Namer, name_readers
from torch_tpu.frontend.sketch import Sketcher
from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import Body, add_call, add_constant, aten, is_random, op_name, outputs_of, remove_dead
from torch_tpu.fx_ir.schemas import functional_of, schema_of
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import MAX_OPS

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_HALF = (torch.float16, torch.bfloat16)
_RESHAPES = {aten.view, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach}
_SHAPE_ONLY = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full}
_UNINITIALISED = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided}


class Untraceable(Exception):
    """The code cannot be one static graph. The message says why."""


class TrainMode(Exception):
    """The code updates BatchNorm statistics or applies dropout."""


class WeightWritten(Exception):
    """The code writes to the argument at `args[0]`, so that one is no constant."""


class View(NamedTuple):
    """An output that shares memory: with argument `position`, or with graph output `base`, laid out by `layout`."""

    position: int | None
    base: int
    layout: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Result(NamedTuple):
    """How eager returns one output. `strides` are given where it is dense, and not contiguous."""

    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None
    view: View | None


@dataclass(frozen=True)
class Trace:
    """Its graph maps the arguments at `positions` to `results`, the new values of `mutated`, then outputs that only the
    backend reads, such as views' bases."""

    graph: fx.Graph
    positions: tuple[int, ...]
    results: tuple[Result, ...]
    mutated: tuple[int, ...]


def is_dense(x: torch.Tensor) -> bool:
    """Whether the tensor is plain values in memory."""
    wraps = torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python) or is_functorch_wrapped_tensor(x)
    return x.layout is torch.strided and not (x.is_meta or x.is_nested or x.is_quantized or wraps)


def extent_of(x: torch.Tensor) -> int:
    """The elements of memory from the tensor's first to its last."""
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) + 1


def widened(x: torch.Tensor) -> torch.Tensor:
    """The tensor as the float graph holds it."""
    x = x.detach()
    return x if x.is_cpu and x.dtype not in _HALF else x.to("cpu", torch.float32 if x.dtype in _HALF else x.dtype)


class Tracer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, keep: Container[Any], namer: Namer, by_name: Mapping[str, Callable[..., Any]] | None = None
    ) -> None:
        super().__init__()
        self.by_name = by_name or {}  # more decompositions, for ops that may not exist yet
        self.keep, self.namer = keep, namer
        self.graph = fx.Graph()
        self._aliases = WeakIdKeyDictionary()
        self._weights: Mapping[int, str] = {}
        self._args: list[Any] = []
        self._originals: dict[int, torch.Tensor] = {}
        self._random_state: torch.Tensor | None = None
        self.sketcher: Sketcher | None = None

    def trace(self, function: Callable[..., Any], args: Sequence[Any], weights: Mapping[int, str]) -> Trace:
        """`weights` names the arguments that are constants. No argument changes, and no random number is used up."""
        self._weights, positions = weights, list[int]()
        self._args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        for position, x in enumerate(self._args):
            if not isinstance(x, torch.Tensor):
                continue
            if position in weights or not x.numel():
                node = add_constant(self.graph, widened(x), weights.get(position, "empty"))
            else:
                node = self.graph.placeholder(f"input_{len(positions)}")
                positions.append(position)
            self._own(x, _described(node, x, constant=node.op == "get_attr"), position)
        with torch.inference_mode():
            try:
                with self:
                    outputs = list(function(*self._args))
                return self._finish(outputs, tuple(positions))
            finally:
                for position, original in self._originals.items():
                    self._args[position].copy_(original)
                if self._random_state is not None:
                    torch.set_rng_state(self._random_state)

    def _finish(self, outputs: list[Any], positions: tuple[int, ...]) -> Trace:
        if not all(isinstance(y, torch.Tensor) for y in outputs):
            raise Untraceable("it returns something other than tensors")
        nodes = [self.node(y) for y in (*outputs, *(self._args[position] for position in self._originals))]
        storages = [self._aliases[y].storage for y in outputs]
        sharing, bases = Counter(storages), dict[Storage, int]()
        results = []
        for y, storage in zip(outputs, storages, strict=True):
            view = None
            if _is_plain_view(y, storage) and (storage.position is not None or sharing[storage] > 1):
                if storage.position is None and storage not in bases:
                    bases[storage] = len(nodes)
                    nodes.append(storage.node)
                geometry = tuple(y.shape), y.stride(), y.storage_offset() - storage.offset
                view = View(storage.position, bases.get(storage, 0), storage.strides, *geometry)
            strides = None if y.is_contiguous() or 0 in y.stride() else torch.empty_like(y, device="meta").stride()
            results.append(Result(y.dtype, y.device, strides, view))
        self.graph.output(nodes)
        remove_dead(self.graph)
        self.namer.name_inputs(self.graph)
        name_readers(self.graph)
        return Trace(self.graph, positions, tuple(results), tuple(self._originals))

    def node(self, x: torch.Tensor) -> fx.Node:
        """The current value of a tensor. One that the tracer never saw made is a constant."""
        if (alias := self._aliases.get(x)) is None:
            with _disable_current_modes():
                self._own(x, _described(add_constant(self.graph, widened(x).clone()), x, constant=True))
            return self.node(x)
        if (current := alias.refreshed()) is not alias:
            self._aliases[x] = current
        return current.node

    def is_constant(self, *tensors: Any) -> bool:
        leaves: list[Any] = []
        fx.node.map_aggregate(tensors, leaves.append)
        return all(self.node(x).meta["constant"] for x in leaves if isinstance(x, torch.Tensor))

    def _own(self, x: torch.Tensor, node: fx.Node, position: int | None = None) -> None:
        self._aliases[x] = Alias(Storage(node, x.stride(), int(x.storage_offset()), position))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, torch._ops.OpOverload):
            raise Untraceable(f"{op.name()} chooses its path from tensor values")
        if len(self.graph.nodes) > 2 * MAX_OPS:
            raise TpuError(f"The model has over {MAX_OPS:,} ops, the limit for one graph. Compile it in parts.")
        packet, schema = op.overloadpacket, schema_of(op)
        named = schema.named(args, kwargs or {})
        if decomposition := DECOMPOSITIONS.get(op) or DECOMPOSITIONS.get(packet) or self.by_name.get(schema.name):
            with self:
                result = decomposition(self, *named.values())
            if result is not NotImplemented:
                return result
        if schema.written:
            return self._mutate(op, named, schema.written)
        if packet in _RESHAPES and op is not aten.view.dtype:
            result = op(**named)
            return self._bind(result, aten.reshape.default, {"self": args[0], "shape": list(result.shape)})
        kept = packet is not aten.reshape and (op in self.keep or packet in self.keep)
        if not kept and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            try:
                with self:
                    return op._op_dk(_COMPOSITE, *args, **(kwargs or {}))
            except Untraceable:
                if packet is not aten.one_hot or named["num_classes"] < 0:  # one_hot only reads values to check them
                    raise
        return self._primitive(op, named)

    def _primitive(self, op: Any, named: dict[str, Any]) -> Any:
        packet = op.overloadpacket
        if packet in _SHAPE_ONLY or packet is aten.lift_fresh:
            return op(**named)
        if packet in _UNINITIALISED:
            return op(**named).zero_()
        if packet is aten.clone or (packet is aten._to_copy and _keeps_values(named["self"].dtype, named.get("dtype"))):
            result = op(**named)
            self._own(result, self.node(named["self"]))
            return result
        if not self.is_constant(named):
            if packet is aten.as_strided or op is aten.view.dtype:
                raise Untraceable(f"{op_name(op)} reads memory directly")
            if torch.Tag.data_dependent_output in op.tags or _has_dynamic_shape(op, named):
                raise Untraceable(f"{op_name(op)} makes a size or a number from tensor values")
        return self.record(op, **named)

    def record(self, target: Any, /, **named: Any) -> Any:
        """Runs `target`, and records it as one node."""
        with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
            if is_random(target) and self._random_state is None:
                self._random_state = torch.get_rng_state()
            result = self.sketcher(target, named) if self.sketcher and not self.is_constant(named) else None
            return self._bind(target(**named) if result is None else result, target, named)

    def _bind(self, result: Any, target: Any, named: dict[str, Any]) -> Any:
        constant = self.is_constant(named) and not is_random(target)
        kwargs = {name: fx.node.map_aggregate(value, self._argument) for name, value in named.items()}
        layer = None if constant else self.namer.layer(op_name(target))
        node = add_call(self.graph, target, kwargs, layer=layer, constant=constant)
        if isinstance(body := named.get("body"), Body):
            node.meta["body"] = body.graph
        if isinstance(result, torch.Tensor):
            self._adopt(result, _described(node, result, constant), named.get("self"))
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if isinstance(item, torch.Tensor):
                    part = self.graph.call_function(operator.getitem, (node, index))
                    part.meta["layer"] = layer and self.namer.part(layer, index)
                    self._adopt(item, _described(part, item, constant), None)
        return result

    def _adopt(self, result: torch.Tensor, node: fx.Node, source: Any) -> None:
        if not result.numel():
            self._own(result, _described(add_constant(self.graph, widened(result)), result, constant=True))
        elif isinstance(source, torch.Tensor) and torch._C._is_alias_of(result, source):  # type: ignore[attr-defined]
            alias = self._aliases[source]
            self._aliases[result] = alias._replace(views=(*alias.views, node))
        else:
            self._own(result, node)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.node(value)
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value

    def _mutate(self, op: Any, named: dict[str, Any], written: tuple[str, ...]) -> Any:
        targets = [named[name] for name in written]
        if not all(isinstance(x, torch.Tensor) for x in targets) or len(op._schema.returns) > len(targets):
            raise Untraceable(f"{op_name(op)} writes to its arguments in a way that cannot be followed")
        if op.overloadpacket in (aten.detach_, aten.requires_grad_):
            return targets[0]
        functional = functional_of(op)
        if torch.Tag.inplace_view in op.tags:
            if functional is None or self._aliases[targets[0]].storage.position is not None:
                raise Untraceable(f"{op_name(op)} changes the shape of a tensor in place")
            with self:
                self._aliases[targets[0]] = self._aliases[functional(**named)]
            return op(**named)
        if functional is None:
            values = self.record(composites.OutOfPlace(op, written), **named)
        else:
            with self:
                values = [functional(**{k: v for k, v in named.items() if k != "out"}).to(targets[0].dtype)]
        for target, value in zip(targets, values, strict=True):
            self.write(target, value)
        return None if not op._schema.returns else targets[0] if len(targets) == 1 else tuple(targets)

    def write(self, target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Stores `value`, which has the target's shape and dtype, in `target`."""
        if target.shape != value.shape:
            raise Untraceable("an out= argument is resized")
        with _disable_current_modes():
            self.node(target)
            alias = self._aliases[target]
            position = alias.storage.position
            if not target.numel():
                return target
            if position in self._weights:
                raise WeightWritten(position)
            if position is not None and position not in self._originals:
                self._originals[position] = self._args[position].clone()
            before = alias.storage.node
            alias.write(self.node(value), self.namer.layer)
            if self.sketcher and alias.storage.node.meta["constant"] > before.meta["constant"]:
                raise RuntimeError("a constant's values count, so it cannot lie where sketches do")
            return target.copy_(value.clone())

    def scan(
        self, step: Callable[..., Any], states: Sequence[Any], sequences: Sequence[Any], reverse: bool = False
    ) -> list[torch.Tensor]:
        """Records a loop as one node. Tensors that `step` reads from outside must be constants."""
        with _disable_current_modes(), torch.autocast("cpu", enabled=False):
            examples = [widened(x).clone() for x in (*states, *(x[0] for x in sequences))]
            inner = Tracer(self.keep, self.namer, self.by_name).trace(step, examples, {})
            body = inner.graph
            body.output_node().args = (outputs_of(body)[: len(inner.results)],)
            arguments = {"states": list(states), "sequences": list(sequences), "body": Body(body), "reverse": reverse}
            results = composites.scan(examples[: len(states)], [*map(widened, sequences)], Body(body), reverse)
            return self._bind([y.to(sequences[0]) for y in results], composites.scan, arguments)

    @contextmanager
    def scope(self, label: str) -> Iterator[None]:
        """Names the ops inside apart from their like in the same module."""
        outer, self.namer.scope = self.namer.scope, f"{label}."
        try:
            yield
        finally:
            self.namer.scope = outer

    def refuse_training(self) -> None:
        raise TrainMode


def _is_plain_view(y: torch.Tensor, storage: Storage) -> bool:
    """Whether sizes, strides and an offset say all about how `y` sees its storage, as they do not for complex parts."""
    dtype = torch.float32 if y.dtype in _HALF else y.dtype
    return bool(y.numel()) and dtype == storage.node.meta["dtype"] and not (y.is_conj() or y.is_neg())


def _described(node: fx.Node, x: torch.Tensor, constant: bool) -> fx.Node:
    node.meta.update(shape=tuple(x.shape), dtype=torch.float32 if x.dtype in _HALF else x.dtype, constant=constant)
    return node


def _keeps_values(source: torch.dtype, target: torch.dtype | None) -> bool:
    return target in (None, source) or {source, target} <= {torch.float32, *_HALF}


def _has_dynamic_shape(op: Any, named: Mapping[str, Any]) -> bool:
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in named["indices"])
    return torch.Tag.dynamic_output_shape in op.tags and op.overloadpacket is not aten.one_hot
