"""`export`: one call of a model as one self-contained Program."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch_tpu.backend.dynamo import outer_hooks
from torch_tpu.backend.module_paths import parameter_names, unwrapped
from torch_tpu.backend.session import Call, Session, session_of
from torch_tpu.compiler.pipeline import Ports
from torch_tpu.diagnostics.comparison import Comparison
from torch_tpu.frontend.roles import Roles
from torch_tpu.frontend.tracer import widened
from torch_tpu.fx_ir.graph import outputs_of
from torch_tpu.ir import nesting
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import FloatGraph
from torch_tpu.ir.graph import Port, State
from torch_tpu.lowering.pixel_input import from_pixels
from torch_tpu.lowering.states import with_states
from torch_tpu.program import Program, executable_of, set_report_defaults
from torch_tpu.quant.calibration.table import CalibrationTable
from torch_tpu.tools.comparison import compare_call, model_name
from torch_tpu.tools.export_graph import CUT, whole_graph
from torch_tpu.tools.export_state import Watch, initial_value, refuse_other_start, refuse_unheld, steady_step
from torch_tpu.tools.inspection import Arguments, copied, unchanged

_NO_TYPE = "  an input or output has a dtype or rank that the device lacks"


def export(
    compiled: Any,
    /,
    *args: Any,
    cut_at: str | Sequence[str] | None = None,
    pixel_input: Mapping[str, Any] | None = None,
    integer_inputs: bool = False,
    integer_outputs: bool = False,
    **kwargs: Any,
) -> Program:
    """The program for these arguments' shapes. It keeps the names and nesting of the inputs and outputs.

    `cut_at` names modules or layers whose results become the outputs, in place of the model's own. With
    `pixel_input={"mean": ..., "std": ..., "layout": "nhwc"}` the first input is uint8 pixels, which the program itself
    takes to (pixel / 255 − mean) / std. With `integer_inputs` it takes integers, and with `integer_outputs` it returns
    them; `Program.inputs` and `Program.outputs` have their scales.

    What the model keeps from call to call becomes the program's states. The model itself is left as it was.
    """
    if not isinstance(integer_inputs, bool):  # it is the model's own argument
        kwargs["integer_inputs"], integer_inputs = integer_inputs, False
    session = session_of(compiled)
    if hooks := outer_hooks(compiled):
        raise TpuError(
            f"The hook {getattr(hooks[0], '__name__', hooks[0])} is on a wrapper around the compiled code, so a "
            "program would leave it out. Remove it, or register it on the module that you pass to torch.compile."
        )
    input_names, output_names = getattr(session.root, "_tpu_ports", (None, None))
    with unchanged(session, args, kwargs) as start:
        step, settled = steady_step(session, (args, kwargs), start)
        call, watch = step.call, _watch(step.call, (args, kwargs), cut_at)
        refuse_unheld(step, watch)
        given = nesting.flatten_call(call.args, call.kwargs, input_names or _parameters(session))
        traced, returned, writes, tensors = whole_graph(step, given, cut_at)
        initial = [initial_value(step, start, x) for x in tensors]
        states = [State.of(name, widened(value).numpy()) for name, value in initial]
        refuse_other_start(step, start, settled, tensors, watch)
    if output_names and cut_at is None:
        returned = returned._replace(names=list(output_names))

    def arrange(source: FloatGraph) -> FloatGraph:
        named = replace(
            source.graph, inputs=_named(source.graph.inputs, given), outputs=_named(source.graph.outputs, returned)
        )
        source = with_states(replace(source, graph=named), states, writes)
        return source if pixel_input is None else from_pixels(source, pixel_input, session.settings.policy.may_quantise)

    roles = Roles(frozenset(range(len(outputs_of(traced)))))
    built = session.compile(call, traced, roles, session.cache, Ports(arrange, integer_inputs, integer_outputs))
    if not built.device_stages:
        listed = "\n".join(f"  {op}" for op in built.host_ops) or _NO_TYPE
        raise TpuError(f"A program cannot hold ops that run on the host:\n{listed}\nReplace them, or {CUT}.")
    stage = built.device_stages[0]
    program = Program(executable_of(stage.program), input_spec=given.spec, output_spec=returned.spec)
    table = stage.settings.policy.calibration
    compare = _comparer(session, copied((args, kwargs))) if cut_at is None else None
    set_report_defaults(program, table=table and CalibrationTable(table), compare=compare)
    program._name = model_name(session)
    return program


def _watch(call: Call, arguments: Arguments, cut_at: Any) -> Watch:
    """A cut is seen at the innermost module that holds it."""
    session, modules, watched = call.session, call.names().modules, []
    for name in () if cut_at is None else [cut_at] if isinstance(cut_at, str) else cut_at:
        path = unwrapped(str(name))
        while path and path not in modules:
            path = path.rpartition(".")[0]
        watched.append(modules[path] if path else None)
    copy = session.copy_for(*arguments)
    return Watch(copy.module if copy else session.eager, arguments, [] if None in watched else watched)  # type: ignore[arg-type]


def _parameters(session: Session) -> list[str]:
    """The module that torch.export.unflatten gives takes *args, and keeps their names apart."""
    if calls := getattr(session.root, "module_call_graph", None):
        return list(calls[0].signature.forward_arg_names or ())
    return parameter_names(session.eager if session.root is None else session.root.forward)


def _comparer(session: Session, arguments: Any) -> Callable[[], Comparison | None]:
    """Compares for the report, when asked, if the model is still there and still the one that was exported."""
    alive, settings, digest = weakref.ref(session), session.settings, session.check_weights(*arguments)

    def compare() -> Comparison | None:
        if (now := alive()) is None or now.is_training or now.collector or now.settings is not settings:
            return None
        return compare_call(now, *arguments)[0] if now.check_weights(*arguments) == digest else None

    return compare


def _named(ports: Sequence[Port], flat: nesting.Flat) -> tuple[Port, ...]:
    """The first ports take the names and dtypes of the call's tensors."""
    triples = zip(ports, flat.names, flat.leaves, strict=False)
    named = [replace(port, name=name, dtype=str(x.dtype).removeprefix("torch.")) for port, name, x in triples]
    return (*named, *ports[len(named) :])
