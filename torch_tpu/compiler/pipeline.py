"""The whole road, from a traced graph to programs. Read it top to bottom."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import fx

from torch_tpu.compiler.options import Settings
from torch_tpu.compiler.simplify import simplify
from torch_tpu.device_sim import reference
from torch_tpu.frontend.tracer import Trace
from torch_tpu.fx_ir import graph as float_graph
from torch_tpu.fx_ir.graph import ancestors, inputs_of, layer_of, op_name, outputs_of
from torch_tpu.fx_passes.insert_observers import Record, insert_observers
from torch_tpu.fx_passes.partition import Stage, partition
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import FloatGraph
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.verify import verify_graph
from torch_tpu.lowering.lower import lower
from torch_tpu.lowering.planning import plan
from torch_tpu.program import Program, run_arrays
from torch_tpu.quant.quantise import quantise
from torch_tpu.quant.weights.integers import WeightCache


class HostOp(NamedTuple):
    """What does not run on the device. `reason` ends with the user's source line, which `source` holds alone."""

    name: str
    reason: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def host_op(name: str, reason: str, source: str) -> HostOp:
    return HostOp(name, f"{reason} ({source})" if source else reason, source)


def fold(trace: Trace, for_integers: bool) -> fx.Graph:
    """The traced graph after the FX passes. What it writes back to its inputs stays exact, if that needs no weights."""
    graph = simplify(trace.graph, for_integers)
    written = ancestors(outputs_of(graph)[len(trace.results) :][: len(trace.mutated)])
    calls = (node for node in written if node.op == "call_function")
    if not any("weight" in node.kwargs or "matmul" in op_name(node.target) for node in calls):
        for node in written:
            node.meta["exact"] = True
    return graph


def observing(graph: fx.Graph, record: Record) -> fx.Graph:
    """The folded graph as calibration runs it."""
    insert_observers(graph, record)
    return graph


def lower_stages(graph: fx.Graph) -> tuple[list[tuple[Stage, FloatGraph | None]], list[HostOp]]:
    """The graph's stages, each with its float op graph unless it runs on the host."""
    whole, refused = lower(graph)
    if whole is not None and whole.graph.ops:
        return [(Stage(graph, inputs_of(graph), outputs_of(graph), False), whole)], []
    stages = [(stage, None if stage.on_host else lower(stage.graph)) for stage in partition(graph, refused)]
    for _, lowered in stages:
        if lowered and lowered.graph is None:
            raise TpuError(
                f"A part of the graph cannot be lowered alone: {[*lowered.refused.values()]}. Please report this."
            )
    layers = ((layer_of(node), reason) for node, reason in refused.items())
    host_ops = [host_op(layer.name, reason, layer.source) for layer, reason in layers]
    return [(stage, lowered and lowered.graph) for stage, lowered in stages], host_ops


@dataclass(frozen=True, eq=False)
class DeviceStage:
    """`gaps` names the layers of a model with trained quantisers that still need calibration."""

    graph: Graph
    gaps: tuple[str, ...]
    trained: bool
    settings: Settings

    @cached_property
    def program(self) -> Program:
        return Program(plan(self.graph, self.settings.policy.target, objective=self.settings.objective))

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arrays = [x.numpy() for x in inputs]
        on_device = self.settings.engine == "device"
        return list(
            map(torch.from_numpy, run_arrays(self.program, arrays) if on_device else reference.run(self.graph, arrays))
        )


def build_stage(
    source: FloatGraph, settings: Settings, cache: WeightCache, integer_outputs: bool = False
) -> DeviceStage:
    quantised = quantise(source, settings.policy, cache, integer_outputs)
    verify_graph(quantised.graph)
    return DeviceStage(quantised.graph, tuple(op.name for op in quantised.gaps), quantised.trained, settings)


class Step(NamedTuple):
    """Reads and writes numbered values."""

    run: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
    inputs: list[int]
    outputs: list[int]


@dataclass(frozen=True, eq=False)
class Compiled:
    """A float graph, ready to run. Its inputs are the first values; `constants` are outputs that no step computes."""

    steps: list[Step]
    outputs: list[int]
    constants: dict[int, torch.Tensor]
    host_ops: list[HostOp]

    @property
    def device_stages(self) -> list[DeviceStage]:
        return [step.run for step in self.steps if isinstance(step.run, DeviceStage)]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values = {**dict(enumerate(inputs)), **self.constants}
        shared = set(values)
        for run, reads, writes in self.steps:
            values.update(zip(writes, run([values[number] for number in reads]), strict=True))
        results = []
        for number in self.outputs:
            results.append(values[number].clone() if number in shared else values[number])
            shared.add(number)
        return results


def compile_graph(graph: fx.Graph, settings: Settings, cache: WeightCache) -> Compiled:
    numbers = {node: number for number, node in enumerate(inputs_of(graph))}
    stages, host_ops = lower_stages(graph)
    steps = []
    for stage, source in stages:
        run = _on_host(stage.graph) if source is None else build_stage(source, settings, cache)
        writes = [numbers.setdefault(node, len(numbers)) for node in stage.outputs]
        steps.append(Step(run, [numbers[node] for node in stage.inputs], writes))
    constants = {numbers.setdefault(y, len(numbers)): y.meta["value"] for y in outputs_of(graph) if y.op == "get_attr"}
    return Compiled(steps, [numbers[node] for node in outputs_of(graph)], constants, host_ops)


def _on_host(graph: fx.Graph) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
    def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch.autocast("cpu", enabled=False):
            results = float_graph.run(graph, inputs)
        return [y.clone(memory_format=torch.contiguous_format) if y._is_view() else y.contiguous() for y in results]

    return run
