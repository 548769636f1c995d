"""From a vector of terms to stored outputs: the `Affine` and `Requant` epilogues."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim.codegen.builder import WORD, Builder, Reader, Word
from torch_tpu.device_sim.codegen.primitives import PAIRED_ORDER, dot_pairs, halves, multiply_low, paired
from torch_tpu.device_sim.codegen.values import F32, I8, I16, I32, I64, LANES, Type, Value, bits_of, vector
from torch_tpu.device_sim.kernels.launch import HOST, LOCAL, address_of, with_slack
from torch_tpu.device_sim.kernels.storage import INT32_MAX, encode, float_bits, from_bits, store_strided
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.epilogue import Affine, Requant
from torch_tpu.ir.ops import Conv, Op, WeightedSum
from torch_tpu.ir.packing import PANEL, epilogue_bytes, pack_epilogue, panel_layout
from torch_tpu.ir.tensors import DType


class Form(NamedTuple):
    """What an epilogue's machine code depends on."""

    terms: int
    output: DType
    real: bool  # the terms are floats
    wide: bool = False  # integer terms need 64 bits
    rounding: str = ""
    narrow: bool = False  # total >> min(rshift, 32) fits 32 bits, so only the products need 64
    bytes: bool = False  # narrower still: terms are centred bytes, and total >> 16 fits 32 bits

    @property
    def term_type(self) -> Type:
        return F32 if self.real else I64 if self.wide else I16 if self.bytes else I32


class Ending(NamedTuple):
    """Where an epilogue's first section is, how far apart the sections are, and the constants that they share."""

    region: Word
    offset: Word
    step: Word
    lanes: Word
    zero_point: Word
    low: Word
    high: Word


class Epilogue:
    """An op's epilogue, ready to launch."""

    def __init__(self, op: Op, wide: bool = False) -> None:
        end, out = op.epilogue, op.output.type
        assert end is not None
        if isinstance(end, Affine):
            self.form = Form(op.terms, out.dtype, real=True)
        else:
            self.form = _integer_form(op, end, wide)
        self.per_channel = isinstance(op, Conv) or end.channels > 1
        if out.dtype.is_float:
            shared = [0, *map(float_bits, end.clamp)]
        else:
            limit = 2**31 if self.form.narrow else 2**63
            shared = [out.zero_point, *(min(max(int(bound), -limit), limit - 1) for bound in end.clamp)]
        if isinstance(op, Conv):
            panel = panel_layout(op)
            self._ending = Ending(LOCAL, 0, panel.nbytes, panel.lanes, *shared)
        elif self.per_channel:
            self._ending = Ending(LOCAL, 0, epilogue_bytes(op), PANEL, *shared)
        else:
            self._section = with_slack(pack_epilogue(end, PANEL, PANEL, PANEL))
            self._ending = Ending(HOST, address_of(self._section), 0, PANEL, *shared)

    def record(self, command: Compute) -> Ending:
        return Ending(LOCAL, command.parameters, *self._ending[2:]) if self.per_channel else self._ending


def _integer_form(op: Op, end: Requant, wide: bool) -> Form:
    bounds, out = [np.asarray(bound, np.float64) for bound in op.term_bounds()], op.output.type
    wide = wide or any(bound.max() > INT32_MAX for bound in bounds)
    if out.dtype.is_float:
        return Form(op.terms, out.dtype, False, wide)
    products = (bound * np.abs(row, dtype=np.float64) for bound, row in zip(bounds, end.multiplier, strict=True))
    total = sum(products, np.abs(end.offset, dtype=np.float64)) + np.exp2(end.rshift - 1.0)
    fits = (total / np.exp2(np.minimum(end.rshift, 32))).max() + abs(out.zero_point) < INT32_MAX - 2
    narrow = bool(fits) and end.rounding != "double" and out.dtype is not DType.I64
    small = isinstance(op, WeightedSum) and all(x.dtype is DType.U8 for x in op.inputs) and end.rounding == "half_up"
    splits = end.rshift.min() >= 16 and total.max() < 2.0**46 and end.multiplier.max() < 2**31 - 2**15
    return Form(op.terms, out.dtype, False, wide, end.rounding, narrow, bool(narrow and small and splits))


class Finisher:
    """Loads one epilogue section, and then turns terms into stored bits."""

    def __init__(self, k: Builder, form: Form, ending: Ending, section: Value) -> None:
        self._k, self._form, self._ending = k, form, ending
        lanes, kind = ending.lanes, vector(F32 if form.real else I32)
        factors = section + lanes * (4 if form.real else 8)
        self._offset = k.load(section, vector(F32 if form.real else I64))
        self._factors = [k.load(factors + lanes * (4 * term), kind) for term in range(form.terms)]
        if not form.real:
            self._rshift = k.load(factors + lanes * (4 * form.terms), vector(I8)).to(I32)
            if not form.output.is_float:
                self._rshift = self._rshift & 63  # unused lanes and damaged parameters hold anything

    def __call__(self, *terms: Value) -> Value:
        form, ending = self._form, self._ending
        if form.output.is_float:
            return encode(self._real(terms).clamp(from_bits(ending.low), from_bits(ending.high)), form.output)
        if not form.narrow:
            result = _shift_round(self._total(terms), self._rshift.to(I64), form.rounding)
            return encode(result.intrinsic("sadd.sat", ending.zero_point).clamp(ending.low, ending.high), form.output)
        result = self._from_bytes(terms) if form.bytes else self._narrow(terms)
        if form.output.itemsize == 1:
            stored = _saturate(result).intrinsic("sadd.sat", ending.zero_point).clamp(0, 255).to(I8)
            return stored.intrinsic("umax", ending.low).intrinsic("umin", ending.high)
        result = result + ending.zero_point
        return (_saturate(result) if form.output is DType.I16 else result).clamp(ending.low, ending.high)

    def _from_bytes(self, terms: Sequence[Value]) -> Value:
        """Splits the total at bit 16, so that each half is one 32-bit dot product of pairs."""
        k, offset = self._k, self._offset + (1 << self._rshift.to(I64) - 1)
        lows = [factor.to(I16) for factor in self._factors]
        highs = [(factor - low >> 16).to(I16) for factor, low in zip(self._factors, lows, strict=True)]
        x, low, high = (paired(*(*pair, pair[0].like(0))[:2]) for pair in (terms, lows, highs))
        below = dot_pairs(k, (offset & 0xFFFF).to(I32).pick(PAIRED_ORDER), x, low)
        above = dot_pairs(k, (offset >> 16).to(I32).pick(PAIRED_ORDER), x, high)
        return (above + (below >> 16) >> (self._rshift - 16 & 31).pick(PAIRED_ORDER)).pick(PAIRED_ORDER)

    def _real(self, terms: Sequence[Value]) -> Value:
        if not self._form.real:
            return self._total(terms).to(F32) * (127 - self._rshift << 23).view(F32)
        total = self._offset
        for term, scale in zip(terms, self._factors, strict=True):
            total = term.multiply_add(scale, total)
        return total

    def _total(self, terms: Sequence[Value]) -> Value:
        return sum((t.to(I64) * m.to(I64) for t, m in zip(terms, self._factors, strict=True)), self._offset)

    def _narrow(self, terms: Sequence[Value]) -> Value:
        """Works on the even and the odd lanes apart, so that no lane has to move."""
        totals = []
        for parity in (0, 1):
            lanes = range(parity, LANES, 2)
            rshift = self._rshift.pick(lanes).to(I64)
            half, total = (1 << rshift).logical_shift(1), self._offset.pick(lanes)
            if self._form.rounding == "half_up":
                total = total + half
            for term, factor in zip(terms, self._factors, strict=True):
                if bits_of(term.element) == 64:
                    total = total + term.pick(lanes) * factor.pick(lanes).to(I64)
                else:
                    total = total + multiply_low(halves(term)[parity], halves(factor)[parity])
            if self._form.rounding != "half_up":
                total = total + half - _tie_goes_down(total, rshift, self._form.rounding)
            totals.append(total)
        first = self._rshift.min(32)
        return shifted_halves(totals[0], totals[1], first) >> self._rshift - first


def _saturate(x: Value) -> Value:
    """To 16 bits: one packing instruction, which halves the work after it."""
    return x.clamp(-(2**15), 2**15 - 1).to(I16)


def shifted_halves(even: Value, odd: Value, rshift: Value) -> Value:
    """32 bits of each 64-bit lane, from bit `rshift` (0 to 32) up, with the even and odd lanes back in their order."""
    low = even.logical_shift(rshift.pick(range(0, LANES, 2)).to(I64)).view(I32)
    high = (odd << (32 - rshift).pick(range(1, LANES, 2)).to(I64)).view(I32)
    return low.pick((lane + lane % 2 * LANES for lane in range(LANES)), high)


def _tie_goes_down(total: Value, rshift: Value, rounding: str) -> Value:
    down = total.logical_shift(63) if rounding == "half_away" else ~total.logical_shift(rshift)
    return down & rshift.min(1)


def _shift_round(total: Value, rshift: Value, rounding: str) -> Value:
    if rounding == "double":
        first = rshift.min(31)
        return _shift_round(_shift_round(total, first, "half_up"), rshift - first, "half_away")
    raised = total + (1 << rshift).logical_shift(1)
    return (raised if rounding == "half_up" else raised - _tie_goes_down(total, rshift, rounding)) >> rshift


def finish_rows(k: Builder, form: Form) -> None:
    """Finishes `rows` vectors at `sums`, and stores `count` lanes of each at `column` bytes past its target."""
    sums, targets, rows, column, count, section, ending = k.arguments
    finish = Finisher(k, form, Reader(k, ending).take(Ending), section)
    kind = vector(form.term_type)
    for row in k.range(rows):
        result = finish(k.load(sums + row * (bits_of(kind) // 8), kind))
        store_strided(k, k.load(targets + row * WORD) + column, result, count)
