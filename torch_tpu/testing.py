"""A check for test suites: the compiled model gives eager's results, on the device."""

from typing import Any

from torch_tpu.ir.errors import TpuError

__all__ = ["assert_parity"]

# The least cosine and euclidean similarity. These catch breakage; a working model is far above them.
_FLOORS = {"f32": (0.9999, 0.999), "bf16": (0.95, 0.85), "f16": (0.95, 0.85)}
_INTEGER_FLOORS = (0.9, 0.5)


class _ParityError(TpuError, AssertionError):
    pass


def assert_parity(
    compiled: Any, /, *args: Any, min_cosine: float | None = None, min_euclidean: float | None = None, **kwargs: Any
) -> Any:
    """Fails unless each output is within the floors of eager's, and the device equals the reference.

    The floors default to those of the coarsest precision in the model. It also fails if nothing ran on the device, or if
    the model is uncalibrated and no precision was named, since float would pass for int8. Returns the `Comparison`.
    """
    from torch_tpu.backend.comparison import compare_call
    from torch_tpu.backend.inspection import device_stages, precision_of
    from torch_tpu.backend.session import session_of

    __tracebackhide__ = True
    for name, floor in (("min_cosine", min_cosine), ("min_euclidean", min_euclidean)):
        if floor is not None and not (isinstance(floor, int | float) and -1 <= floor <= 1):
            raise TpuError(f"{name} is {floor!r}. Pass a number from -1 to 1.")
    session = session_of(compiled)
    if session.is_training:
        raise _ParityError("Nothing ran on the device, because the model is in train mode. Call model.eval() first.")
    comparison, call = compare_call(session, args, kwargs)
    stages, policy = device_stages(call), session.settings.policy
    computing = [op for stage in stages for op in stage.graph.walk()]
    if not computing or not comparison.outputs:
        causes = "; ".join(map(str, call.host_ops)) or "the model computes or returns no tensor"
        raise _ParityError(f"Nothing ran on the device: {causes}. torch_tpu.explain says what runs where.")
    if (
        policy.precision == "auto"
        and policy.calibration is None
        and not all(stage.trained and not stage.gaps for stage in stages)
    ):
        raise _ParityError(
            "The model is not calibrated, so it ran in float, which says nothing of int8. "
            "Calibrate it with torch_tpu.calibrate, or name a precision, as in options={'precision': 'f32'}."
        )
    if not comparison.bit_exact:
        raise _ParityError(
            f"The device differs from the reference at {', '.join(comparison.mismatches)}. Please report this."
        )
    asked = {policy.precision, *(precision for _, precision in policy.overrides)}
    used = asked if "auto" not in asked else map(precision_of, computing)
    cosine, euclidean = min(_FLOORS.get(precision, _INTEGER_FLOORS) for precision in used)
    cosine, euclidean = (
        cosine if min_cosine is None else min_cosine,
        euclidean if min_euclidean is None else min_euclidean,
    )
    failed = [y for y in comparison.outputs if y.cosine < cosine or y.euclidean < euclidean]
    if failed:
        lines = [
            f"{y.name}: cosine {y.cosine:.6f} (floor {cosine}), euclidean {y.euclidean:.4f} (floor {euclidean})"
            for y in failed
        ]
        worst = min(comparison.layers, key=lambda layer: layer.sqnr_db, default=None)
        raise _ParityError(
            "\n".join(["The device differs from eager.", *lines, f"The worst layer is {worst and worst.name}."])
        )
    return comparison
