"""What every op has."""

import enum
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from torch_tpu.ir.epilogue import Epilogue, Requant
from torch_tpu.ir.reach import WHOLE, Reach
from torch_tpu.ir.tensors import Box, DType, Shape, Tensor

Rules = Iterator[tuple[bool, str]]
KINDS: dict[str, type["Op"]] = {}
MATRIX_INPUTS = (DType.U8, DType.I16)


class Reads(enum.Enum):
    """What an op does with the real numbers that it reads, which says how many bits they need."""

    PRODUCTS = enum.auto()  # on the matrix unit, which pays for every byte
    WINDOWS = enum.auto()  # averages them, which hides their rounding
    SUMS = enum.auto()  # adds them, at any width, so they need as many bits as the result
    CURVES = enum.auto()  # multiplies or looks them up: as many bits as the result, and 32 only if they must
    FINE = enum.auto()  # magnifies their differences, so they need 16 bits
    ROWS = enum.auto()  # normalises them, so a quiet row needs as many bits as a loud one
    STEPS = enum.auto()  # rounds them, so the least error may move a result by a whole step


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

    # Traits, from which the quantiser chooses types. The defaults are safe for any op.
    reads: ClassVar[Reads] = Reads.FINE
    reads_wide: ClassVar[bool] = False  # its inputs may have 32 bits
    writes_channels: ClassVar[bool] = True  # its epilogue may give each channel a scale of its own
    copies: ClassVar[bool] = False  # it computes nothing, so it has no precision of its own
    gives_shares: ClassVar[bool] = False  # each row of its result sums to one, so most values are tiny
    in_place: ClassVar[bool] = False  # it changes a part of its first input, which is too dear to convert

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            cls.kind = kind
            KINDS[kind] = cls

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def place(self) -> str:
        """For a message."""
        return f"{self.name} ({self.source})" if self.source else self.name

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

    @property
    def passes_values(self) -> bool:
        """Whether every output is one of the inputs, so that they share its grid."""
        return self.copies

    @property
    def reads_channels(self) -> bool:
        """Whether an op that computes can read a tensor with a scale for each channel."""
        return False

    @property
    def keeps_channels(self) -> bool:
        """Whether an op that passes values on leaves each in its channel."""
        width = self.output.shape[-1]
        values = (index for index, x in enumerate(self.inputs) if x.dtype is self.output.dtype)
        return all(self.channel_start(index) == 0 and self.inputs[index].shape[-1] == width for index in values)

    @property
    def matrix(self) -> Tensor | None:
        """The constant weights that the op multiplies its input by, if it has any."""
        return None

    @property
    def depthwise(self) -> bool:
        """Whether each row of `matrix` reads one channel, its own."""
        return False

    @property
    def sees_input(self) -> bool:
        """Whether any output depends on the input, and not on padding alone."""
        return True

    @property
    def finest_step(self) -> float:
        """The least scale that its input may have."""
        return 0.0

    def channel_start(self, index: int) -> int | None:
        """For an op that passes values on: the output channel at which those of input `index` start, if they stay."""
        return 0 if self.inputs[index].shape[-1] == self.output.shape[-1] else None

    def term_sizes(self, sizes: Sequence[float]) -> Sequence[float | np.ndarray]:
        """The greatest magnitude of each real term, from those of the inputs."""
        return [math.inf]

    def term_steps(self, steps: Sequence[np.ndarray]) -> Sequence[np.ndarray | float]:
        """The real value of one step of each integer term, from those of the inputs."""
        return steps[: self.terms]


@functools.lru_cache(1024)
def follow(shape: Shape, out: Shape) -> tuple[Reach, ...]:
    return tuple(Reach(axis) if size == out[axis] else WHOLE for axis, size in enumerate(shape))


def broadcasts(shapes: list[Shape], out: Shape) -> bool:
    return all(len(s) == len(out) and all(a in (1, b) for a, b in zip(s, out, strict=True)) for s in shapes)


def same_storage(*tensors: Tensor) -> tuple[bool, str]:
    return len({(t.dtype, t.type.zero_point) for t in tensors}) == 1, "values keep their storage and zero point"
