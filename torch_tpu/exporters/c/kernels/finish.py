"""An op's epilogue as a `tpu_end`, rearranged where it can be so that 32-bit arithmetic gives the same bits."""

import numpy as np

from torch_tpu.exporters.c.calls import Fields, float_bits
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import TOTAL_BITS, Requant
from torch_tpu.ir.packing import by_panel, sections

_WORD = 32  # bits
_FIRST_ROUNDING = 31  # bits, in the rounding "double"


class End:
    """For terms that the kernel computes as term − `excess`, of magnitude at most `bounds`.

    Arrays hold Python's integers, one for each channel or one for all.
    """

    def __init__(
        self, op: ops.Op, bounds: list[int | np.ndarray] | None = None, excess: np.ndarray | None = None
    ) -> None:
        requant = op.epilogue
        assert isinstance(requant, Requant)
        self._op, self._requant, self.per_channel = op, requant, isinstance(op, ops.Conv) or requant.channels > 1
        channels = op.output.shape[-1] if self.per_channel else 1
        self._multiplier, self._offset, self._rshift = (
            np.broadcast_to(array, (*array.shape[:-1], channels)).astype(object)
            for array in (requant.multiplier, requant.offset, requant.rshift)
        )
        if excess is not None:
            self._offset = self._offset + excess.astype(object) * self._multiplier[0]
        self._quick: Fields = {}
        self._hasten([int(np.max(bound)) for bound in bounds or op.term_bounds()])

    def fields(self, lanes: int) -> Fields:
        """Where each section serves `lanes` channels."""
        clamp, floats = self._requant.clamp, self._op.output.dtype.is_float
        low, high = (int(bound) for bound in (float_bits(clamp) if floats else clamp))
        common = {"low": low, "high": min(high, 2**63 - 1), "terms": self._op.terms, **self._quick}
        common["rounding"] = f"TPU_{self._requant.rounding.upper()}"
        common["product"] = isinstance(self._op, ops.Mul)
        if self.per_channel:
            return common | {"lanes": lanes, "section_bytes": -(-lanes * (9 + 4 * self._op.terms) // 16) * 16}
        factors = dict(zip(("first", "second"), self._multiplier[:, 0], strict=False))
        return common | {"shared": {"offset": self._offset[0], **factors, "shift": self._rshift[0] - _WORD}}

    def sections(self, lanes: int, width: int = 0) -> np.ndarray:
        """A row of bytes for each panel, where channels come in sets of `width`. There are none if all share one."""
        if not self.per_channel:
            return np.zeros((0, 0), np.uint8)
        words = (self._offset, self._offset >> _WORD, *self._multiplier)
        vectors = [*((word % 2**_WORD).astype(np.uint32) for word in words), (self._rshift - _WORD).astype(np.int8)]
        return sections(*(by_panel(vector, width or len(vector), lanes) for vector in vectors))

    def _hasten(self, bounds: list[int]) -> None:
        """Scales each total by a power of two, through its multipliers and then its terms, until rshift ≥ 32."""
        kind, rounding = self._op.output.type, self._requant.rounding
        if kind.dtype.is_float or max(kind.magnitude, abs(kind.zero_point)) >= 2**30 or kind.dtype.itemsize > 4:
            return
        spare = np.array([31 - int(most).bit_length() for most in np.abs(self._multiplier).max(0)]).clip(0)
        lacking = np.maximum(_WORD - self._rshift, 0)
        boost = max(int((lacking - spare).max()), 0)
        up = np.maximum(lacking - boost, 0)
        half, away = self._rounder()
        multiplier, rshift = self._multiplier << up, self._rshift + up + boost
        offset = (self._offset + half) << up + boost
        away = away << up + boost
        if self._requant.clamp[0] >= kind.zero_point:  # what rounds to less than zero is clamped, however it rounds
            away = away * 0
        most = sum(np.abs(row) * (bound << boost) for row, bound in zip(multiplier, bounds, strict=True)) + np.abs(
            offset
        )
        if rounding == "half_away" and away.all():
            away = away * 0 + 1  # every total is a multiple of its own unit, so any less than that will do
        if (
            max(bounds) << boost < 2**31
            and max(rshift.max(), int(most.max()).bit_length()) <= TOTAL_BITS
            and away.min() == away.max() < 2**_WORD
            and (rounding != "half_even" or self._rshift.all())
        ):
            self._multiplier, self._offset, self._rshift = multiplier, offset - away, rshift
            self._quick = {"quick": True, "boost": boost, "away": away[0]}

    def _rounder(self) -> tuple[np.ndarray, np.ndarray]:
        """What to add to a total before flooring, and by how much less if it is negative."""
        rounding, half = self._requant.rounding, 1 << self._rshift >> 1
        if rounding == "double":
            twice = (self._rshift > _FIRST_ROUNDING).astype(object) * 1
            return half + (twice << _FIRST_ROUNDING - 1), twice << _FIRST_ROUNDING
        return half, np.minimum(half, 1) * (rounding == "half_away")
