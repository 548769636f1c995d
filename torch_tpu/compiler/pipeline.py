"""The whole road, from a traced graph to programs. Read it top to bottom."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import fx

from torch_tpu.compiler.known_plans import planned
from torch_tpu.compiler.options import Settings
from torch_tpu.compiler.resident import Resident, Rows
from torch_tpu.compiler.shares import Shares, sample_tensors
from torch_tpu.compiler.simplify import simplify
from torch_tpu.compiler.unobserved import rangeless, with_branches
from torch_tpu.device_sim import reference
from torch_tpu.frontend.roles import Roles, carried_inputs
from torch_tpu.fx_ir import graph as float_graph
from torch_tpu.fx_ir.graph import MOVEMENT, ancestors, extract, inputs_of, layer_of, op_of, outputs_of
from torch_tpu.fx_passes.insert_observers import Record, insert_observers
from torch_tpu.fx_passes.partition import Stage, partition
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import FloatGraph
from torch_tpu.ir.graph import Graph, State
from torch_tpu.ir.verify import verify_graph
from torch_tpu.lowering.fold_pads import fold_pads
from torch_tpu.lowering.fuse_lookups import fuse_lookups
from torch_tpu.lowering.lower import lower
from torch_tpu.lowering.states import with_states
from torch_tpu.program import Program, device_of, run_arrays
from torch_tpu.quant.policy import Policy
from torch_tpu.quant.quantise import quantise
from torch_tpu.quant.weights.cache import WeightCache


class HostOp(NamedTuple):
    """What does not run on the device. `reason` ends with the user's source line, which `source` holds alone."""

    name: str
    reason: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def host_op(name: str, reason: str, source: str) -> HostOp:
    return HostOp(name, f"{reason} ({source})" if source else reason, source)


def fold(traced: fx.Graph, roles: Roles, policy: Policy) -> fx.Graph:
    """The traced graph after the FX passes, with what must stay in f32 marked as exact."""
    table = policy.calibration if policy.may_quantise else None
    graph = simplify(with_branches(traced, table) if table else traced, policy.may_quantise)
    exact, states = roles.exact, {carried.place for carried in carried_inputs(graph).values()}
    if policy.may_quantise and exact & states and lower(graph).graph:
        exact -= states  # one program holds them, in types with room
    outputs = outputs_of(graph)
    for node in ancestors(outputs[place] for place in exact):
        node.meta["exact"] = True
    for node in rangeless(graph, roles.returned, table) if table else ():
        node.meta.update(exact=True, rangeless=not node.meta.get("exact") and op_of(node) not in MOVEMENT)
    return graph


def observed(traced: fx.Graph, record: Record) -> fx.Graph:
    """The graph that calibration runs."""
    graph = simplify(traced, for_integers=True)
    insert_observers(graph, record)
    return graph


def lower_stages(graph: fx.Graph) -> tuple[list[tuple[Stage, FloatGraph | None]], list[HostOp]]:
    """The graph's stages, each with its float op graph unless it runs on the host."""
    whole, refused = lower(graph)
    if whole is not None and whole.graph.ops:
        return [_with_carried(graph, whole)], []
    stages = [(stage, None if stage.on_host else lower(stage.graph)) for stage in partition(graph, refused)]
    for _, lowered in stages:
        if lowered and lowered.graph is None:
            raise TpuError(
                f"A part of the graph cannot be lowered alone: {[*lowered.refused.values()]}. Please report this."
            )
    layers = ((layer_of(node), reason) for node, reason in refused.items())
    host_ops = [host_op(layer.name, reason, layer.source) for layer, reason in layers]
    return [(stage, lowered and lowered.graph) for stage, lowered in stages], host_ops


def _with_carried(graph: fx.Graph, whole: FloatGraph) -> tuple[Stage, FloatGraph]:
    """The graph as one stage, whose last ports are the states that it carries."""
    inputs, outputs, carried = inputs_of(graph), outputs_of(graph), carried_inputs(graph)
    if not carried:
        return Stage(graph, inputs, outputs, False), whole
    news = [state.place for state in carried.values()]
    reads = sorted(range(len(inputs)), key=lambda number: inputs[number] in carried)
    writes = [*(place for place in range(len(outputs)) if place not in news), *news]
    inputs, outputs = [inputs[number] for number in reads], [outputs[place] for place in writes]
    ports = replace(
        whole.graph,
        inputs=tuple(whole.graph.inputs[number] for number in reads),
        outputs=tuple(whole.graph.outputs[place] for place in writes),
    )
    stage = Stage(
        extract(inputs, (node for node in graph.nodes if node.op == "call_function"), outputs), inputs, outputs, False
    )
    states = [State.of(state.name, np.zeros(1, np.float32)) for state in carried.values()]
    return stage, with_states(replace(whole, graph=ports), states)


@dataclass(frozen=True, eq=False)
class DeviceStage:
    """`gaps` names the layers of a model with trained quantisers that still need calibration. `rows` is by state."""

    graph: Graph
    gaps: tuple[str, ...]
    trained: bool
    settings: Settings
    rows: dict[str, Rows | None] = field(default_factory=dict)

    @cached_property
    def program(self) -> Program:
        return Program(planned(self.graph, self.settings.policy.target, self.settings.objective))

    @cached_property
    def _resident(self) -> Resident:
        return Resident(self.program, self.rows)

    @cached_property
    def _shares(self) -> Shares | None:
        return Shares.of(self.graph, self.settings.policy.target, self.settings.objective)

    def for_any_batch(self, batched: list[bool]) -> Shares | None:
        """How to run it on more or fewer samples in the inputs that are `batched`, if that changes no bit of any."""
        if self.settings.engine != "device":
            return None
        if self._shares and self._shares.batched == batched:
            return self._shares
        ports = [port for port, own in zip(self.graph.inputs, batched, strict=True) if own]
        if not ports or sample_tensors(self.graph, ports) is None:
            return None
        return Shares(device_of(self.program), ports[0].shape[0], batched)

    def forget_program(self) -> None:
        for name in ("program", "_resident", "_shares"):
            vars(self).pop(name, None)

    def __call__(self, inputs: Sequence[torch.Tensor], in_place: bool = False) -> list[torch.Tensor]:
        on_device = self.settings.engine == "device"
        if on_device and self.rows:
            return self._resident.run(inputs, in_place)
        if on_device and self._shares:
            return self._shares(inputs)
        arrays = [x.numpy() for x in inputs]
        results = run_arrays(self.program, arrays) if on_device else reference.run(self.graph, arrays)
        return list(map(torch.from_numpy, results))


class Ports(NamedTuple):
    """What an export asks of its program's ports. `arrange` names, pairs and prepares them."""

    arrange: Callable[[FloatGraph], FloatGraph]
    integer_inputs: bool = False
    integer_outputs: bool = False


def build_stage(source: FloatGraph, settings: Settings, cache: WeightCache, ports: Ports | None = None) -> DeviceStage:
    arrange, integer_inputs, integer_outputs = ports or Ports(lambda same: same)
    quantised = quantise(arrange(source), settings.policy, cache, integer_outputs, integer_inputs)
    graph = fold_pads(fuse_lookups(quantised.graph, reference.run_op))
    verify_graph(graph)
    return DeviceStage(graph, tuple(op.name for op in quantised.gaps), quantised.trained, settings)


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

    def __call__(self, inputs: Sequence[torch.Tensor], in_place: bool = False) -> list[torch.Tensor]:
        """If `in_place`, an input that is a cache may be updated and given back as its own new value."""
        values = {**dict(enumerate(inputs)), **self.constants}
        shared = set(values)
        for run, reads, writes in self.steps:
            given = [values[number] for number in reads]
            results = run(given, in_place) if isinstance(run, DeviceStage) else run(given)
            values.update(zip(writes, results, strict=True))
        results = []
        for number in self.outputs:
            results.append(values[number].clone() if number in shared else values[number])
            shared.add(number)
        return results


def compile_graph(graph: fx.Graph, settings: Settings, cache: WeightCache, ports: Ports | None = None) -> Compiled:
    """With `ports`, the result is one program or none."""
    if ports and (whole := lower(graph).graph):
        return Compiled([Step(build_stage(whole, settings, cache, ports), [], [])], [], {}, [])
    numbers = {node: number for number, node in enumerate(inputs_of(graph))}
    stages, host_ops = lower_stages(graph)
    if ports:
        return Compiled([], [], {}, host_ops)
    steps = []
    for stage, source in stages:
        run = _on_host(stage.graph) if source is None else build_stage(source, settings, cache)
        if isinstance(run, DeviceStage) and run.graph.states:
            run = replace(run, rows=_rows(graph, stage))
        writes = [numbers.setdefault(node, len(numbers)) for node in stage.outputs]
        steps.append(Step(run, [numbers[node] for node in stage.inputs], writes))
    constants = {numbers.setdefault(y, len(numbers)): y.meta["value"] for y in outputs_of(graph) if y.op == "get_attr"}
    return Compiled(steps, [numbers[node] for node in outputs_of(graph)], constants, host_ops)


def _rows(graph: fx.Graph, stage: Stage) -> dict[str, Rows | None]:
    outputs = outputs_of(graph)
    return {
        name: rows and (rows[0], stage.outputs.index(outputs[rows[1]]))
        for name, _, rows in carried_inputs(graph).values()
    }


def _on_host(graph: fx.Graph) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
    def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch.autocast("cpu", enabled=False):
            results = float_graph.run(graph, inputs)
        return [y.clone(memory_format=torch.contiguous_format) if y._is_view() else y.contiguous() for y in results]

    return run
