"""The values of one call at every stage of the road, from an ONNX file to the device."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from torch_tpu.backend.eager_gaps import Visit, tensors_in
from torch_tpu.backend.session import Call, session_of
from torch_tpu.device_sim import reference
from torch_tpu.diagnostics.dumps import Tensors, graph_tensors
from torch_tpu.frontend.tracer import widened
from torch_tpu.fx_ir.graph import describe, layer_of, run
from torch_tpu.tools.inspection import copied, inspect_call
from torch_tpu.tools.program_runs import StageRun, stage_runs


class Values(NamedTuple):
    """`tensors` are in running order, and `layers` says which layer computes each."""

    tensors: Tensors
    layers: dict[str, str]
    outputs: Tensors


class Stages:
    """`onnx` and `eager` name a value after its module. `traced` and `folded` use its key in a calibration table."""

    def __init__(
        self, compiled: Any, args: Sequence[Any], kwargs: Mapping[str, Any], onnx_path: Path | None = None
    ) -> None:
        self.session, self.args, self.kwargs, self.onnx_path = session_of(compiled), args, kwargs, onnx_path
        self._file_names: dict[str, str] = {}

    @cached_property
    def eager(self) -> Values:
        """What each module without submodules returns."""
        values, calls, names = Values({}, {}, {}), Counter[str](), self.session.names()

        def record(layer: str, module: torch.nn.Module, _: Any, result: Any) -> None:
            stem = f"{layer}#{calls[layer]}" if calls[layer] else layer
            calls[layer] += 1
            for path, y in tensors_in(result):
                name = f"{stem}[{path}]" if path else stem
                values.tensors[name], values.layers[name] = _array(y), layer
                if int(path if path.isdecimal() else 0) < len(own := getattr(module, "_tpu_outputs", ())):
                    self._file_names[name] = own[int(path or 0)]

        with ExitStack() as hooks, torch.no_grad():
            for module, path in {module: path for path, module in reversed(names.modules.items())}.items():
                if path and not module._modules:
                    hooks.enter_context(module.register_forward_hook(partial(record, names.label(path))))
            args, kwargs = copied((tuple(self.args), dict(self.kwargs)))
            return values._replace(outputs=self._outputs(self.session.eager(*args, **kwargs)))

    @cached_property
    def onnx(self) -> Values:
        """ONNX Runtime's values, wherever the imported model has a module that computes the same."""
        from torch_tpu.diagnostics.onnx_runtime import run_file

        model: Any = self.session.root
        assert self.onnx_path is not None
        eager, given = self.eager, {**dict(zip(model.input_names, self.args, strict=False)), **self.kwargs}
        found = run_file(self.onnx_path, {name: x.numpy() for name, x in given.items()}, self._file_names.values())
        theirs = {name: found[own] for name, own in self._file_names.items() if own in found}
        tensors = {name: y for name, y in theirs.items() if y.dtype.kind == eager.tensors[name].dtype.kind}
        return Values(tensors, eager.layers, {name: found[name] for name in model.output_names})

    @cached_property
    def traced(self) -> Values:
        """Its outputs, like `folded`'s, are those of its graphs, by number."""
        return self._run(self.traced_graphs)

    @cached_property
    def traced_modules(self) -> Values:
        """The traced values under `eager`'s names: the model's outputs, and each module that became a single op."""
        layers = [layer_of(node) for graph in self.traced_graphs for node in graph.nodes if node.op == "call_function"]
        counts, traced = Counter(layer.paths[0] for layer in layers if layer.paths), self.traced.tensors
        tensors = {y.name: traced[y.key] for y in layers if counts[y.name] == 1 and y.key in traced}
        return Values(tensors, self.eager.layers, self._outputs(self._tracing[1]))

    @cached_property
    def folded(self) -> Values:
        return self._run(self.folded_graphs)

    @cached_property
    def traced_graphs(self) -> list[fx.Graph]:
        return [visit.variant.captured.trace.graph for visit in self._visits if visit.variant.captured]

    @cached_property
    def folded_graphs(self) -> list[fx.Graph]:
        return [self.session.float_graph(visit.variant.captured) for visit in self._visits if visit.variant.captured]

    @cached_property
    def is_trained(self) -> bool:
        """Whether the model brings quantisers of its own."""
        return any("fake_quant" in str(node.target) for graph in self.traced_graphs for node in graph.nodes)

    @property
    def has_half_floats(self) -> bool:
        """Eager rounds after each layer of such a model, and the float graphs do not."""
        given = (x for _, x in tensors_in([self.args, self.kwargs]))
        weights = (x for module in self.session.names().modules.values() for x in module.parameters(recurse=False))
        return any(x.is_floating_point() and x.element_size() == 2 for x in (*given, *weights))

    @cached_property
    def call(self) -> tuple[Call, Tensors]:
        """The call on the device, and its outputs."""
        call, result = inspect_call(self.session, self.args, self.kwargs)
        return call, self._outputs(result)

    @cached_property
    def programs(self) -> list[StageRun]:
        return list(stage_runs(self.call[0]))

    def text(self, stage: str) -> str:
        return "\n".join(map(describe, self.traced_graphs if stage == "traced" else self.folded_graphs))

    def stored(self, stage: str, like_folded: bool) -> Tensors:
        """The "reference" or "device" tensors, as they are stored, or with the names, axes and units of `folded`."""
        tensors: Tensors = {}
        for number, program in enumerate(self.programs):
            stored = program.stored if stage == "device" else reference_values(program)
            if not like_folded:
                tensors |= {name if name not in tensors else f"{name}#{number}": y for name, y in stored.items()}
                continue
            types = graph_tensors(program.stage.graph)
            origins = {x.name: origin for x, origin in program.source.notes.origins.items()}
            for name, y in stored.items():
                if name in program.truth and (order := origins[name].order) is not None:
                    real = reference.dequantise(y, types[name].type) if program.truth[name].dtype.kind == "f" else y
                    tensors[origins[name].layer.key] = real.transpose(np.argsort(order))
        return tensors

    @cached_property
    def _tracing(self) -> tuple[Call, Any]:
        return inspect_call(self.session, self.args, self.kwargs, tracing=True)

    @property
    def _visits(self) -> list[Visit]:
        return [visit for visit in self._tracing[0].visits if visit.variant.captured]

    def _run(self, graphs: Iterable[fx.Graph]) -> Values:
        values = Values({}, {}, {})

        def record(node: fx.Node, y: Any) -> None:
            if isinstance(y, torch.Tensor) and (layer := layer_of(node)).key and layer.key not in values.tensors:
                values.tensors[layer.key], values.layers[layer.key] = np.atleast_1d(y.numpy()), layer.name

        with torch.no_grad():
            for graph, visit in zip(graphs, self._visits, strict=True):
                for y in run(graph, visit.inputs or [], record):
                    values.outputs[f"output.{len(values.outputs)}"] = y.numpy()
        return values

    def _outputs(self, result: Any) -> Tensors:
        found = list(tensors_in(result))
        names = [path if path and not path[0].isdigit() else f"output.{path}".rstrip(".") for path, _ in found]
        names = getattr(self.session.root, "_tpu_ports", ((), names))[1]
        return {name: _array(y) for name, (_, y) in zip(names, found, strict=True)}


def reference_values(program: StageRun) -> Tensors:
    """The reference's tensors, from the inputs that the device had."""
    graph, tensors = program.stage.graph, Tensors()
    inputs = [program.stored[port.tensor.name] for port in graph.inputs]
    reference.run_stored(graph, inputs, lambda tensor, y: tensors.update({tensor.name: y}))
    return tensors


def _array(y: torch.Tensor) -> np.ndarray:
    """A copy, since a later layer may work in place."""
    return widened(y).numpy().copy()
