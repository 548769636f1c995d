"""A check for test suites: the compiled model gives eager's results, on the device."""

import numbers
from typing import TYPE_CHECKING, Any

from torch_tpu.ir.errors import TpuError

if TYPE_CHECKING:
    from torch_tpu.diagnostics.comparison import Comparison

__all__ = ["assert_parity"]


def assert_parity(
    compiled: Any,
    /,
    *args: Any,
    min_cosine: float | None = None,
    min_euclidean: float | None = None,
    min_centred_cosine: float | None = None,
    **kwargs: Any,
) -> "Comparison":
    """Fails unless each output is within the floors of eager's, and the device equals the reference.

    The centred cosine is taken about the mean, and of the output's worst part, such as the scores beside its boxes.
    The floors default to those of the coarsest precision in the model. It also fails if nothing ran on the device, or
    if the model is uncalibrated and no precision was named, since float would pass for int8. A failure names the layer
    most to blame, with `overrides` that were tried and helped; its `.comparison` has the rest.
    """
    from torch_tpu.tools.parity import check_parity  # not at the top, so that importing this does not import torch

    __tracebackhide__ = True
    floors = {"min_cosine": min_cosine, "min_euclidean": min_euclidean, "min_centred_cosine": min_centred_cosine}
    for name, floor in floors.items():
        is_number = isinstance(floor, numbers.Real) and not isinstance(floor, bool)
        if floor is not None and not (is_number and -1 <= floor <= 1):
            raise TpuError(f"{name} is {floor!r}. Pass a number from -1 to 1.")
    return check_parity(compiled, (args, kwargs), *floors.values())
