"""What the user asked for: precisions, scheme and calibration."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch_tpu.ir.layer import Layer
from torch_tpu.ir.precisions import FLOATS
from torch_tpu.ir.target import Target
from torch_tpu.quant.calibration.contents import Contents


def matches(pattern: str, path: str) -> bool:
    """Whether a glob names a module or layer, or a module that holds it."""
    parts = path.split(".")
    return pattern == path or any(fnmatchcase(".".join(parts[: n + 1]), pattern) for n in range(len(parts)))


@dataclass(frozen=True)
class Policy:
    target: Target
    precision: str = "auto"
    overrides: tuple[tuple[str, str], ...] = ()
    scheme: str = "asymmetric"
    equalise: bool = True
    calibration: Contents | None = None

    def override(self, layer: Layer) -> str | None:
        """The precision of the last override that matches."""
        found = (
            precision
            for pattern, precision in reversed(self.overrides)
            if any(matches(pattern, path) for path in layer.paths)
        )
        return next(found, None)

    def is_free(self, layer: Layer) -> bool:
        """Whether the user left the layer's precision to us."""
        return self.precision == "auto" and self.override(layer) is None

    @property
    def may_quantise(self) -> bool:
        own = self.calibration is not None if self.precision == "auto" else self.precision not in FLOATS
        return own or any(precision not in FLOATS for _, precision in self.overrides)
