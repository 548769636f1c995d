"""One graph from Dynamo, and tracing it for concrete arguments. It holds nothing of any one model."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_tpu.backend import dynamo
from torch_tpu.backend.module_paths import Locator, ModelNames
from torch_tpu.frontend.naming import Namer
from torch_tpu.frontend.tracer import Trace, Tracer, Untraceable, is_dense
from torch_tpu.fx_ir.graph import inputs_of, layer_of
from torch_tpu.importers.pytorch.ops import QUANTISER_OPS
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import MAX_OPS
from torch_tpu.ir.tensors import MAX_ELEMENTS
from torch_tpu.lowering.lower import KEPT

Counts = Counter[tuple[str, str]]


class Captured(NamedTuple):
    """`plain` holds the results that are not tensors, by position. `counts` go on to the call's next graph.

    `tracked` are the places, among the graph's outputs, of those that need gradients in eager.
    """

    trace: Trace
    plain: dict[int, Any]
    counts: Counts
    grad_mode: bool | None
    tracked: tuple[int, ...]


class Segment:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.sources = dynamo.arguments_of(module)
        self.break_reason = dynamo.break_reason(module)
        self.tracked_results, self.tracked_arguments = dynamo.gradients_of(module)

    def capture(self, args: Sequence[Any], weights: Mapping[int, str], names: ModelNames, counts: Counts) -> Captured:
        locator = Locator(names, self.module, self.sources, args)
        self._check_limits(args, locator)
        tracer = Tracer(KEPT, Namer(counts), QUANTISER_OPS)
        interpreter, plain = _Interpreter(self.module, tracer, locator), {}

        def tensors(*values: Any) -> list[torch.Tensor]:
            results = interpreter.run(*values)
            plain.update({i: y for i, y in enumerate(results) if y is None or isinstance(y, bool | int | float)})
            return [y for i, y in enumerate(results) if i not in plain]

        try:
            trace = tracer.trace(tensors, args, weights)
        except Untraceable as reason:
            place = tracer.namer.place
            raise Untraceable(str(reason), place.path or "the model", place.source) from None
        for position, node in zip(trace.positions, inputs_of(trace.graph), strict=True):
            if name := names.ports.get(id(args[position])):
                node.meta["layer"] = replace(layer_of(node), name=name)
        places = [place for place in range(len(trace.results) + len(plain)) if place not in plain]
        tracked = [place in self.tracked_results for place in places]
        tracked += [position in self.tracked_arguments for position in trace.mutated]
        tracked_places = tuple(place for place, wanted in enumerate(tracked) if wanted)
        return Captured(trace, plain, tracer.namer.counts, interpreter.grad_mode, tracked_places)

    def _check_limits(self, args: Sequence[Any], locator: Locator) -> None:
        nodes = self.module.graph.nodes
        if len(nodes) > MAX_OPS:
            raise TpuError(
                f"The model has {len(nodes):,} ops, and the limit for one graph is {MAX_OPS:,}. Compile it in parts."
            )
        size, largest = dynamo.largest_result(self.module, args)
        if largest and size > MAX_ELEMENTS:
            what = "An input" if largest.op == "placeholder" else locator.place(largest).path or "A tensor"
            raise TpuError(
                f"{what} has {size:,} elements, and the limit is {MAX_ELEMENTS:,}. Use a smaller input or batch."
            )
        if not all(is_dense(x) for x in args if isinstance(x, torch.Tensor)):
            raise Untraceable("it reads a meta, sparse, nested or quantised tensor", "the model", "")


class _Interpreter(fx.Interpreter):
    """Tells the tracer where each node comes from, and opens the wrappers that matter only to autograd."""

    def __init__(self, module: fx.GraphModule, tracer: Tracer, locator: Locator) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.tracer, self.locator = tracer, locator
        self.grad_mode: bool | None = None

    def run_node(self, node: fx.Node) -> Any:
        if node.op.startswith("call"):
            self.tracer.namer.place = self.locator.place(node)
            if dynamo.differentiates(node):
                raise Untraceable("it computes gradients")
        return super().run_node(node)

    def call_module(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.fetch_attr(target).state_dict():
            raise Untraceable("Dynamo hides the weights of this module")
        return super().call_module(target, args, kwargs)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None
        if target is torch._C._set_grad_enabled:
            self.grad_mode = args[0]
            return None
        if name in ("tag_activation_checkpoint", "wrap"):
            return self._inner(args[0])(*args[1:])
        if name == "autograd_function_apply":
            return self._inner(args[0])(*args[2:])[0]
        if name == "scan":
            body, states, sequences, extra = args
            if self.tracer.is_constant(extra):
                step, constants = (
                    self._inner(body, inside=True),
                    [x.float() if isinstance(x, torch.Tensor) else x for x in extra],
                )
                return self.tracer.scan(lambda *values: step(*values, *constants), states, sequences)
        return super().call_function(target, args, kwargs)

    def _inner(self, module: fx.GraphModule, inside: bool = False) -> Callable[..., Any]:
        return module.forward if inside else _Interpreter(module, self.tracer, self.locator).run
