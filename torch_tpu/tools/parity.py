"""The judgement behind `assert_parity`, and the words of its failures."""

from typing import Any

from torch_tpu.backend.eager_gaps import tensors_in
from torch_tpu.backend.session import Call, Session, session_of
from torch_tpu.diagnostics.comparison import Comparison
from torch_tpu.diagnostics.similarity import Floors, Similarity
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.tools.batches import Arguments
from torch_tpu.tools.comparison import compare_outputs, comparison_of, eager_result, output_floors
from torch_tpu.tools.inspection import device_stages, inspect_call
from torch_tpu.tools.remedy import Remedy, find_remedy


class ParityError(TpuError, AssertionError):
    """`comparison` is None if the model did not get as far as being compared."""

    def __init__(self, message: str, comparison: Comparison | None = None) -> None:
        super().__init__(message)
        self.comparison = comparison


def check_parity(compiled: Any, arguments: Arguments, *asked: float | None) -> Comparison:
    """`asked` are the floors that the user gave, in the order of `Floors`."""
    __tracebackhide__ = True
    session = session_of(compiled)
    if session.is_training:
        raise ParityError("Nothing ran on the device, because the model is in train mode. Call model.eval() first.")
    call, result = inspect_call(session, *arguments)
    expected = eager_result(session, *arguments)
    comparison = comparison_of(call, compare_outputs(expected, result))
    if reason := _proves_nothing(session, call, expected):
        raise ParityError(reason, comparison)
    if not comparison.bit_exact:
        message = f"The device differs from the reference at {', '.join(comparison.mismatches)}. Please report this."
        raise ParityError(message, comparison)
    floors = output_floors(session, call, *asked)

    def failing(outputs: list[Similarity]) -> list[Similarity]:
        return [y for y in outputs if not floors.passed_by(y)]

    if not (failed := failing(comparison.outputs)):
        return comparison
    lines = ["The device differs from eager.", *(_shortfall(y, floors) for y in failed)]
    blame = comparison.blame
    lines += [f"The worst layer: {layer.findings()}" for layer in blame[:1]]
    remedy = find_remedy(session, arguments, expected, blame, comparison.outputs, lambda found: not failing(found))
    lines.append(_advice(session, remedy, remedy is not None and not failing(remedy.outputs)))
    raise ParityError("\n".join(lines), comparison)


def _shortfall(y: Similarity, floors: Floors) -> str:
    part = f" in its part {y.part}" if y.part else ""
    return (
        f"  {y.name}: cosine {y.cosine:.6f} (floor {floors.cosine}), "
        f"euclidean {y.euclidean:.4f} (floor {floors.euclidean}), "
        f"centred cosine {y.centred_cosine:.4f}{part} (floor {floors.centred_cosine})"
    )


def _proves_nothing(session: Session, call: Call, expected: Any) -> str | None:
    """Why a pass would be an accident, if it would."""
    stages, policy = device_stages(call), session.settings.policy
    ran = [op for stage in stages for op in stage.graph.walk()]
    outputs = [y for _, y in tensors_in(expected) if y.numel()]
    if not ran or not outputs or (call.host_ops and all(isinstance(op, ops.Movement | ops.Convert) for op in ran)):
        causes = "; ".join(map(str, call.host_ops)) or "the model computes or returns no tensor"
        return f"Nothing ran on the device: {causes}. torch_tpu.explain says what runs where."
    named = policy.precision != "auto" or "*" in dict(policy.overrides)
    if not named and policy.calibration is None and not all(stage.trained and not stage.gaps for stage in stages):
        return (
            "The model is not calibrated, so it ran in float, which says nothing of int8. "
            "Calibrate it with torch_tpu.calibrate, or name a precision, as in options={'precision': 'f32'}."
        )
    if any(y.isnan().all() for y in outputs):
        return "One of eager's outputs is all NaN, so there is nothing to compare. Check the inputs and the weights."
    return None


def _advice(session: Session, remedy: Remedy | None, passes: bool) -> str:
    if remedy is None:
        return (
            "Widening the worst layers does not help. If the error is spread over many, try "
            "torch_tpu.search_precision; torch_tpu.compare shows each layer."
        )
    own = {name: kept for name, kept in session.settings.policy.overrides if name not in remedy.overrides}
    cosine, euclidean = min(y.cosine for y in remedy.outputs), min(y.euclidean for y in remedy.outputs)
    centred = min(y.centred_cosine or 0.0 for y in remedy.outputs)
    outcome = "this check passes" if passes else "it comes nearer, and torch_tpu.search_precision can widen more"
    return (
        f"With options={{'overrides': {own | remedy.overrides!r}}} {outcome}: "
        f"cosine {cosine:.6f}, euclidean {euclidean:.4f}, centred cosine {centred:.4f}."
    )
