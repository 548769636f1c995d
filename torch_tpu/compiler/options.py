"""From the `options=` of torch.compile to one checked value."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.executable import OBJECTIVES
from torch_tpu.ir.precisions import PRECISIONS
from torch_tpu.ir.target import resolve_target
from torch_tpu.quant.calibration.table import CalibrationTable
from torch_tpu.quant.policy import Policy
from torch_tpu.quant.scales import SCHEMES

FIDELITY = 0.99  # the centred cosine that calibration checks for
_CHOICES = {  # the default comes first
    "precision": ("auto", *PRECISIONS),
    "scheme": SCHEMES,
    "fallback": ("warn", "error"),
    "engine": ("device", "reference"),
    "objective": OBJECTIVES,
}
_OTHERS = ("target", "overrides", "calibration", "equalise", "fidelity", "dump_dir", "config")


@dataclass(frozen=True)
class Settings:
    policy: Policy
    fallback: str = "warn"
    engine: str = "device"
    objective: str = "cycles"
    dump_dir: Path | None = None
    fidelity: float | None = FIDELITY

    def __deepcopy__(self, memo: Any) -> "Settings":
        return self


def parse_options(options: Any) -> Settings:
    if not isinstance(options, Mapping):
        raise TpuError(f"options is a {type(options).__name__}. Pass a dict.")
    for key in options:
        _choice("option", key, (*_CHOICES, *_OTHERS))
    chosen = {key: _choice(key, options.get(key, values[0]), values) for key, values in _CHOICES.items()}
    target, overrides = resolve_target(options.get("target", "edge")), parse_overrides(options.get("overrides"))
    for precision in (chosen["precision"], *(precision for _, precision in overrides)):
        if precision not in ("auto", *target.precisions):
            raise TpuError(
                f"The target {target.name!r} has no {precision}. "
                f"Choose from {', '.join(target.precisions)}, or use another target."
            )
    if not isinstance(equalise := options.get("equalise", True), bool):
        raise TpuError(f"The option equalise is {equalise!r}. Pass True or False.")
    fidelity = options.get("fidelity", FIDELITY)
    if fidelity is False:  # TOML has no None
        fidelity = None
    if fidelity is not None and not (isinstance(fidelity, Real) and 0 < float(fidelity) < 1):
        raise TpuError(
            f"The option fidelity is {fidelity!r}. Pass a centred cosine between 0 and 1, such as {FIDELITY}, "
            "or None to turn calibration's check off."
        )
    table = options.get("calibration")
    if table is not None and not isinstance(table, CalibrationTable):
        table = CalibrationTable.load(_path("calibration", table, "a CalibrationTable or the path of one"))
    dump_dir = None if options.get("dump_dir") is None else _path("dump_dir", options["dump_dir"], "a folder's path")
    contents = None if table is None else table._contents
    policy = Policy(target, chosen["precision"], overrides, chosen["scheme"], equalise, contents)
    goal = None if fidelity is None else float(fidelity)
    return Settings(policy, chosen["fallback"], chosen["engine"], chosen["objective"], dump_dir, goal)


def parse_overrides(overrides: Any) -> tuple[tuple[str, str], ...]:
    overrides = {} if overrides is None else overrides
    if not isinstance(overrides, Mapping) or not all(isinstance(pattern, str) for pattern in overrides):
        raise TpuError("overrides maps globs of module names to precisions. Pass a dict such as {'layer4.*': 'bf16'}.")
    return tuple(
        (pattern, _choice(f"precision for {pattern!r}", name, PRECISIONS)) for pattern, name in overrides.items()
    )


def _choice(what: str, value: Any, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise TpuError(f"Unknown {what}: {value!r}. {suggestion(value, choices)}")
    return value


def _path(option: str, value: Any, wanted: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TpuError(f"The option {option} is a {type(value).__name__}. Pass {wanted}.")
    return Path(value)
