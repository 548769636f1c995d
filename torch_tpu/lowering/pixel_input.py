"""Puts a camera's uint8 pixels in front of a float op graph, with the normalisation as its first op."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import affine
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import FloatGraph
from torch_tpu.ir.graph import Port
from torch_tpu.ir.tensors import DType, Tensor, TensorType

_LAYOUTS = ("nchw", "nhwc")
_MOST_COLOURS = 4


def from_pixels(source: FloatGraph, options: Mapping[str, Any], integer: bool) -> FloatGraph:
    """The first input becomes pixels, which the graph takes to (pixel / 255 − mean) / std."""
    port, notes = next(iter(source.graph.inputs), None), source.notes
    if port is None or len(port.shape) != 4 or not port.is_float:
        found = f"{port.name} is {port.dtype}{list(port.shape)}" if port else "there is none"
        raise TpuError(f"pixel_input needs a float image of four axes as the first input, and {found}. Leave it out.")
    own = "nhwc" if port.shape[1] > _MOST_COLOURS >= port.shape[3] else "nchw"
    sizes = dict(zip(own, port.shape, strict=True))
    layout, mean, std = _parse(options, sizes["c"])
    x, stored = port.tensor, "".join(own[axis] for axis in port.order)

    def tensor(role: str, kind: TensorType) -> Tensor:
        made = Tensor(f"{x.name}.{role}", tuple(sizes[axis] for axis in "nhwc"), kind)
        notes.layers[made] = notes.layers[x]
        return made

    pixels = tensor("pixels", TensorType.plain(DType.U8))
    real = pixels if integer else tensor("real", x.type)
    scaled = x if stored == "nhwc" else tensor("scaled", x.type)
    steps: list[ops.Op] = [] if integer else [ops.Convert(name=real.name, inputs=(pixels,), outputs=(real,))]
    normalise = affine(1 / 255 / std, shift=-mean / std)
    steps.append(ops.WeightedSum(name=scaled.name, inputs=(real,), outputs=(scaled,), epilogue=normalise))
    if scaled is not x:
        notes.origins[scaled] = notes.origins[x]
        whole: dict[str, Any] = {"order": tuple(map("nhwc".index, stored)), "starts": (0,) * 4, "steps": (1,) * 4}
        steps.append(ops.Strided(name=x.name, inputs=(scaled,), outputs=(x,), **whole))
    camera = Port(port.name, pixels, tuple(sizes[axis] for axis in layout), tuple(map(layout.index, "nhwc")), "uint8")
    graph = replace(source.graph, inputs=(camera, *source.graph.inputs[1:]), ops=(*steps, *source.graph.ops))
    return replace(source, graph=graph)


def _parse(options: Mapping[str, Any], channels: int) -> tuple[str, np.ndarray, np.ndarray]:
    try:
        layout = options.get("layout", "nchw").lower()
        mean, std = (
            np.broadcast_to(np.asarray(options.get(key, default), np.float64).ravel(), channels)
            for key, default in (("mean", 0), ("std", 1))
        )
        known = set(options) <= {"mean", "std", "layout"} and layout in _LAYOUTS
        if known and np.isfinite([mean, std]).all() and (std > 0).all():
            return layout, mean, std
    except (AttributeError, TypeError, ValueError):
        pass
    raise TpuError(
        f"pixel_input is {options!r}. Pass {{'mean': ..., 'std': ..., 'layout': 'nchw' or 'nhwc'}}, "
        f"with one number or {channels} for each of the first two, and a std above zero."
    )
