"""`explain`, and the looked-at call that it shares with `compare` and `export`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_tpu.backend.session import Call, Session, session_of
from torch_tpu.backend.snapshot import Snapshot
from torch_tpu.compiler.pipeline import DeviceStage, HostOp
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.precisions import FLOATS, precision_of
from torch_tpu.program import Program

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def copied(value: Any) -> Any:
    """The same call, on tensors that the model may write to."""
    return tree_map_only(torch.Tensor, lambda x: x if isinstance(x, torch.nn.Parameter) else x.detach().clone(), value)


def inspect_call(
    session: Session, args: Sequence[Any], kwargs: Mapping[str, Any], tracing: bool = False
) -> tuple[Call, Any]:
    """Runs the model on copies of the arguments, after reading every weight in full. Its state is put back."""
    with unchanged(session, args, kwargs) as before:
        call, result = quiet_call(session, (tuple(args), dict(kwargs)), tracing, before)
        return call, before.apart(result)


def unchanged(session: Session, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Snapshot:
    """A block in which a tool looks at the model, and after which the model is as it was."""
    if session.collector:
        raise TpuError("The model is being calibrated. Leave the calibrate block first.")
    session.check_weights(args, kwargs)
    return session.snapshot(args, kwargs)


def quiet_call(
    session: Session, arguments: Arguments, tracing: bool = False, before: Snapshot | None = None
) -> tuple[Call, Any]:
    """Runs the model on copies of the arguments, with no warning. `before` learns of the parameters that it writes."""
    args, kwargs = copied(arguments)
    call = Call(session, args, kwargs, inspecting=True, tracing=tracing)
    with torch.no_grad():
        result = session.perform(call)
    for visit in call.visits if before else ():
        if visit.variant.captured and visit.inputs:
            for position, value in zip(visit.variant.captured.trace.positions, visit.inputs, strict=True):
                if isinstance(visit.args[position], torch.nn.Parameter):
                    before.keep(visit.args[position], value.to(visit.args[position]))  # type: ignore[union-attr]
    return call, result


def device_stages(call: Call) -> list[DeviceStage]:
    return [stage for visit in call.visits if visit.variant.compiled for stage in visit.variant.compiled.device_stages]


@dataclass(frozen=True)
class Coverage:
    """What one call runs where.

    `precisions` gives each layer's. `gaps` are the layers of a partly quantised model that only calibration can
    quantise. `graph_breaks` are Dynamo's reasons for cutting the model.
    """

    programs: list[Program]
    host_ops: list[HostOp]
    precisions: dict[str, str]
    gaps: list[str]
    graph_breaks: list[str]

    def __str__(self) -> str:
        by_precision: dict[str, list[str]] = {}
        for name, precision in self.precisions.items():
            by_precision.setdefault(precision, []).append(name)
        lines = [f"{len(self.programs)} on the device (programs), {len(self.host_ops)} on the host (ops)"]
        commonest = max(by_precision.values(), key=len, default=None)
        for precision, names in by_precision.items():
            lines.append(f"{precision}: {len(names)} layers" + ("" if names is commonest else f": {', '.join(names)}"))
        lines += [f"host: {op}" for op in self.host_ops]
        lines += [f"graph break: {reason}" for reason in self.graph_breaks]
        for name in self.gaps:
            state = "float until calibrated" if self.precisions.get(name) in FLOATS else "scaled by calibration"
            lines.append(f"no trained quantiser, so {state}: {name}")
        return "\n".join(lines)


def explain(compiled: Any, /, *args: Any, **kwargs: Any) -> Coverage:
    """Says what runs on the device for these arguments and in which precision, and why the rest does not."""
    call, _ = inspect_call(session_of(compiled), args, kwargs)
    stages = device_stages(call)
    computing = (op for stage in stages for op in stage.graph.walk() if not isinstance(op, ops.Movement | ops.Convert))
    return Coverage(
        [stage.program for stage in stages],
        call.host_ops,
        {op.name: precision_of(op) for op in computing},
        [name for stage in stages for name in stage.gaps],
        [reason for visit in call.visits if (reason := visit.site.segment.break_reason)],
    )
