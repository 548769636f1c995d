"""What every op has."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from torch_tpu.ir.epilogue import Epilogue, Requant
from torch_tpu.ir.reach import WHOLE, Reach
from torch_tpu.ir.tensors import Box, DType, Shape, Tensor

Rules = Iterator[tuple[bool, str]]
KINDS: dict[str, type["Op"]] = {}
MATRIX_INPUTS = (DType.U8, DType.I16)


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """`name` is the user's layer, and `source` their line. Unless an op says otherwise, its inputs broadcast."""

    name: str = ""
    source: str = ""
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    epilogue: Epilogue | None = None

    kind: ClassVar[str]
    arity: ClassVar[tuple[int, int]] = (1, 1)

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            cls.kind = kind
            KINDS[kind] = cls

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def multiplier(self) -> np.ndarray | None:
        """One for each channel; an op with two terms has a row for each."""
        if not isinstance(self.epilogue, Requant):
            return None
        return self.epilogue.multiplier[0] if self.terms == 1 else self.epilogue.multiplier

    @property
    def rshift(self) -> np.ndarray | None:
        return self.epilogue.rshift if isinstance(self.epilogue, Requant) else None

    @property
    def terms(self) -> int:
        """How many terms the op gives its epilogue; 0 if it has none."""
        return 0

    @property
    def whole_axes(self) -> tuple[int, ...]:
        """Output axes that a tile must cover whole."""
        return ()

    @property
    def depth(self) -> int:
        """How many products or inputs are combined into each output."""
        return 1

    @property
    def macs(self) -> int:
        return 0

    def reach(self, index: int) -> tuple[Reach, ...]:
        """For each axis of input `index`, the part that an output tile needs."""
        return follow(self.inputs[index].shape, self.output.shape)

    def window(self, index: int, box: Box) -> Box:
        """The box of input `index` that the output tile `box` needs."""
        pairs = zip(self.reach(index), self.inputs[index].shape, strict=True)
        return tuple(reach.span(box[reach.axis or 0], size) for reach, size in pairs)

    def term_bounds(self) -> list[int | np.ndarray]:
        """The greatest magnitude of each integer term, for all channels or for each."""
        return [x.type.magnitude for x in self.inputs[: self.terms]]

    def rules(self) -> Rules:
        """Pairs of a condition and what it demands. The verifier stops at the first that fails."""
        yield broadcasts([x.shape for x in self.inputs], self.output.shape), "inputs broadcast to the output"


def follow(shape: Shape, out: Shape) -> tuple[Reach, ...]:
    return tuple(Reach(axis) if size == out[axis] else WHOLE for axis, size in enumerate(shape))


def broadcasts(shapes: list[Shape], out: Shape) -> bool:
    return all(len(s) == len(out) and all(a in (1, b) for a, b in zip(s, out, strict=True)) for s in shapes)


def same_storage(*tensors: Tensor) -> tuple[bool, str]:
    return len({(t.dtype, t.type.zero_point) for t in tensors}) == 1, "values keep their storage and zero point"
