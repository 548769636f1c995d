"""Finds where the compiler would round an exported graph, by compiling it.

Every tensor is given a made-up range of its own, so only the graph's structure and the target decide its type. Tensors
that still come out on one grid must share it, and a scale that is a power of two was fixed by its op.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu.compiler.pipeline import lower_stages
from torch_tpu.compiler.simplify import simplify
from torch_tpu.frontend.naming import Namer, Place
from torch_tpu.frontend.tracer import Tracer, Untraceable
from torch_tpu.fx_ir.graph import layer_of
from torch_tpu.fx_ir.schemas import schema_of
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.float_graph import FloatGraph, computed_reals, reals
from torch_tpu.ir.precisions import PRECISIONS
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.lowering.lower import KEPT
from torch_tpu.quant.calibration.contents import Contents, Entry
from torch_tpu.quant.calibration.observer import Observation
from torch_tpu.quant.calibration.ranges import Range
from torch_tpu.quant.policy import Policy, matches
from torch_tpu.quant.quantise import quantise

_ROUNDED = (DType.U8, DType.I16)
_RANGE_SPACING = 1e-5  # enough for float32 scales to differ, and too little to sway a choice


class Group(NamedTuple):
    """Nodes whose results share one grid. It is `fixed` if the target leaves no choice of scale."""

    nodes: list[fx.Node]
    dtype: DType
    fixed: TensorType | None


@dataclass
class Sites:
    """`operands` has the nodes that round their inputs again as they read them, and `weights` those that have some."""

    results: list[Group] = field(default_factory=list)
    operands: dict[fx.Node, DType] = field(default_factory=dict)
    weights: dict[fx.Node, DType] = field(default_factory=dict)


def rounding_sites(model: fx.GraphModule, policy: Policy) -> Sites:
    walk, sites = _Walk(model), Sites()
    traced = walk.trace()
    paths = sorted({path for node in traced.nodes for path in layer_of(node).paths})
    for pattern, _ in policy.overrides:
        if not any(matches(pattern, path) for path in paths):
            raise TpuError(f"The override {pattern!r} matches no module or layer. {suggestion(pattern, paths)}")
    by_key = {layer_of(ours).key: theirs for ours, theirs in walk.results.items()}
    by_name = {layer_of(ours).name: theirs for ours, theirs in walk.makers.items()}
    for _, source in lower_stages(simplify(traced, for_integers=True))[0]:
        if source:
            graph = quantise(source, replace(policy, calibration=_made_up_table(source), equalise=False)).graph
            tensors = (*(port.tensor for port in graph.inputs), *(y for op in graph.ops for y in op.outputs))
            types = {x.name: x.type for x in tensors}
            sites.results += _groups(source, types, by_key)
            _add_operands(sites, source, policy, types, by_name)
    return sites


def _made_up_table(source: FloatGraph) -> Contents:
    keys = dict.fromkeys(origin.layer.key for origin in source.notes.origins.values())
    peaks = {key: 1.1 + index * _RANGE_SPACING for index, key in enumerate(keys)}
    return Contents({key: Entry(Range(-x, x, x), Observation(-x, x)) for key, x in peaks.items()}, "minmax")


def _groups(source: FloatGraph, types: dict[str, TensorType], by_key: dict[str, fx.Node]) -> list[Group]:
    rounded = {
        x: kind for x in source.notes.origins if x.dtype.is_float and (kind := types.get(x.name)) and _is_rounded(kind)
    }
    classes = DisjointSet(rounded)
    for op in source.graph.ops:
        for x in computed_reals(op):
            a, b = types.get(x.name), types.get(op.output.name)
            if a and b and a.dtype is b.dtype and (op.passes_values or (a == b and not _is_fixed(a))):
                for each in (x, op.output):
                    classes.add(each)
                classes.merge(x, op.output)
    results = {x: None for x in rounded if source.notes.origins[x].order is not None and source.key(x) in by_key}
    members: dict[Tensor, list[Tensor]] = {}
    for x in results:
        if not _is_copy(source, x, results):
            members.setdefault(classes[x], []).append(x)
    groups = []
    for tensors in members.values():
        fixed = next((rounded[x] for x in tensors if _is_fixed(rounded[x])), None) if len(tensors) == 1 else None
        groups.append(Group([by_key[source.key(x)] for x in tensors], rounded[tensors[0]].dtype, fixed))
    return groups


def _is_rounded(kind: TensorType) -> bool:
    return kind.dtype in _ROUNDED


def _is_fixed(kind: TensorType) -> bool:
    return not isinstance(kind.scale, tuple) and math.frexp(kind.scale)[0] == 0.5


def _is_copy(source: FloatGraph, x: Tensor, others: Container[Tensor]) -> bool:
    """Whether all the values of a tensor come from one of the `others` or from a table, and so are on its grid."""
    while (op := source.producer.get(x)) and op.passes_values and len(reals(op)) == 1:
        if (x := reals(op)[0]) in others or x.data is not None:
            return True
    return False


def _add_operands(
    sites: Sites, source: FloatGraph, policy: Policy, types: dict[str, TensorType], by_name: dict[str, fx.Node]
) -> None:
    for op in source.graph.ops:
        layer = source.layer(op.output)
        node, precision = by_name.get(layer.name), PRECISIONS[policy.override(layer) or policy.precision]
        if node is None or precision.is_float:
            continue
        arriving = {types[x.name].dtype for x in computed_reals(op) if x.name in types}
        if op.matrix:
            sites.weights[node] = precision.weights
        elif isinstance(op, ops.Gather) and (table := types.get(op.output.name)) and _is_rounded(table):
            sites.weights[node] = DType.I8 if table.dtype is DType.U8 else DType.I16
        too_wide = op.matrix and precision.activations is DType.U8 and arriving != {DType.U8}
        if too_wide or (not op.passes_values and any(dtype.is_float for dtype in arriving)):
            sites.operands[node] = precision.activations


class _Walk(fx.Interpreter):
    """Traces an exported graph as it would run in eval mode.

    For nodes of the trace, `makers` has the exported node that recorded each, and `results` the first that gave it.
    """

    def __init__(self, model: fx.GraphModule) -> None:
        super().__init__(model)
        self.extra_traceback = False
        self.tracer = Tracer(KEPT, Namer())
        self.makers: dict[fx.Node, fx.Node] = {}
        self.results: dict[fx.Node, fx.Node] = {}
        self._buffers = {name: x.clone() for name, x in model.named_buffers()}  # which train mode writes to

    def trace(self) -> fx.Graph:
        nodes = self.graph.find_nodes(op="placeholder")
        if not all("val" in node.meta for node in nodes):
            raise TpuError("The Quantizer needs an exported graph. Pass torch.export.export(model, args).module().")
        examples = tree_map_only(torch.Tensor, _example, [node.meta["val"] for node in nodes])

        def tensors(*args: Any) -> list[torch.Tensor]:
            return [y for y in tree_leaves(self.run(*args, enable_io_processing=False)) if torch.is_tensor(y)]

        try:
            return self.tracer.trace(tensors, examples, {}).graph
        except Untraceable as reason:
            path = self.tracer.namer.place.path or "The model"
            raise TpuError(f"{path} cannot run on the device: {reason}. Quantise the parts around it.") from None

    def run_node(self, node: fx.Node) -> Any:
        path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
        self.tracer.namer.place = Place(path, leaf=str(kind).startswith("torch.nn"))
        last = next(iter(reversed(self.tracer.graph.nodes)), None)
        result = super().run_node(node)
        for recorded in reversed(self.tracer.graph.nodes):
            if recorded is last:
                break
            self.makers[recorded] = node
        if isinstance(result, torch.Tensor) and node.op in ("placeholder", "call_function"):
            self.results.setdefault(self.tracer.node(result), node)
        return result

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._buffers[target] if target in self._buffers else super().get_attr(target, args, kwargs)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return None if target == "_guards_fn" else super().call_module(target, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        names = list(schema_of(target).defaults) if hasattr(target, "_schema") else []
        named = dict(zip(names, args, strict=False))
        at_rest = {"train": False, "dropout_p": 0.0} | (
            {"training": False} if named.get("running_mean") is not None else {}
        )
        args = [at_rest.get(name, x) for name, x in named.items()] if names else args
        return target(*args, **{name: at_rest.get(name, x) for name, x in kwargs.items()})


def _example(like: torch.Tensor) -> torch.Tensor:
    """Only its shape matters. A symbolic size is the one that the model was exported with."""
    return torch.zeros(
        [size.node.hint if isinstance(size, torch.SymInt) else size for size in like.shape], dtype=like.dtype
    )
