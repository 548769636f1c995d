"""From a vector of terms to stored outputs: the `Affine` and `Requant` epilogues."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim.codegen.builder import WORD, Builder, Reader, Word
from torch_tpu.device_sim.codegen.primitives import (
    dot_pairs,
    halves,
    multiply_low,
    saturated_bytes,
    saturated_words,
    unwoven,
    woven_order,
)
from torch_tpu.device_sim.codegen.values import F32, I8, I32, I64, LANES, Type, Value, bits_of, joined, vector
from torch_tpu.device_sim.kernels.launch import HOST, LOCAL, address_of, with_slack
from torch_tpu.device_sim.kernels.storage import INT32_MAX, encode, float_bits, from_bits, store_strided
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.epilogue import Affine, Requant
from torch_tpu.ir.ops import Conv, Op, WeightedSum
from torch_tpu.ir.packing import PANEL, epilogue_bytes, pack_epilogue, panel_layout
from torch_tpu.ir.tensors import DType

BATCH = 4  # the most vectors that are finished together
_MOST_FOLDED_RSHIFT = 53  # a byte that is shifted up so far leaves a total within 63 bits


class Form(NamedTuple):
    """What an epilogue's machine code depends on."""

    terms: int
    output: DType
    real: bool  # the terms are floats
    wide: bool = False  # integer terms need 64 bits
    rounding: str = ""
    narrow: bool = False  # total >> min(rshift, 32) fits 32 bits, so only the products need 64
    bytes: bool = False  # narrower still: terms are stored bytes, and total >> 16 fits 32 bits
    high: bool = False  # narrow, and every rshift is at least 32, so only the high half of a total counts
    bare: bool = False  # the output takes all 256 bytes, and its zero point is 0 or fits in a high total

    @property
    def term_type(self) -> Type:
        return F32 if self.real else I64 if self.wide else I32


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
    narrow = bool(fits) and out.dtype is not DType.I64
    small = isinstance(op, WeightedSum) and all(x.dtype is DType.U8 for x in op.inputs) and end.rounding == "half_up"
    splits = end.rshift.min() >= 16 and total.max() < 2.0**46 and end.multiplier.max() < 2**31 - 2**15
    in_bytes = narrow and small and splits
    high = narrow and not in_bytes and end.rshift.min() >= 32
    folds = high and end.rounding == "half_up" and end.rshift.max() <= _MOST_FOLDED_RSHIFT
    bare = narrow and out.dtype is DType.U8 and end.clamp == (0, 255) and (folds or not out.zero_point)
    return Form(op.terms, out.dtype, False, wide, end.rounding, narrow, *map(bool, (in_bytes, high, bare)))


class _Section(NamedTuple):
    offset: Value
    rshift: Value  # 0 for float terms
    factors: Sequence[Value]


class Finisher:
    """Loads epilogue sections, and then turns terms into stored bits.

    One section serves every vector of a batch, or each has its own. `woven` terms come in `woven_order`.
    """

    def __init__(self, k: Builder, form: Form, ending: Ending, sections: Sequence[Value], woven: bool = False) -> None:
        self._k, self._form, self._ending, self._woven = k, form, ending, woven
        loaded: Iterable[Sequence[Value]] = [self._load(section) for section in sections]
        if woven:
            order = woven_order(len(sections))
            fields = (joined(field).pick(order).split(len(sections)) for field in zip(*loaded, strict=True))
            loaded = zip(*fields, strict=True)
        self._sections = [_Section(offset, rshift, factors) for offset, rshift, *factors in loaded]

    def _load(self, section: Value) -> list[Value]:
        k, form, lanes = self._k, self._form, self._ending.lanes
        first, rshift = section + lanes * (4 if form.real else 8), k.constant(0, vector(I32))
        factors = [k.load(first + lanes * (4 * term), vector(F32 if form.real else I32)) for term in range(form.terms)]
        if not form.real:
            rshift = k.load(first + lanes * (4 * form.terms), vector(I8)).to(I32)
            if not form.output.is_float:
                rshift = rshift & 63  # unused lanes and damaged parameters hold anything
        return [k.load(section, vector(F32 if form.real else I64)), rshift, *factors]

    def centre(self, zero_points: Sequence[Value]) -> None:
        """Takes the zero points out of the offsets, so that terms can be stored values. Totals may wrap on the way."""
        for index, section in enumerate(self._sections):
            excess = (factor.to(I64) * zero for factor, zero in zip(section.factors, zero_points, strict=True))
            self._sections[index] = section._replace(offset=section.offset - sum(excess))

    def __call__(self, *batch: Sequence[Value]) -> Value:
        """Takes the terms of one vector or of several, and gives their results joined."""
        form, ending = self._form, self._ending
        compute = self._from_bytes if form.bytes else self._narrow if form.narrow else self._general
        results = list(map(compute, itertools.cycle(self._sections), batch))
        if form.narrow and form.output.itemsize == 1:
            limits = None if form.bare else (ending.zero_point, ending.low, ending.high)
            return saturated_bytes(self._k, results, limits, self._woven)
        if form.narrow:
            results = [result + ending.zero_point for result in results]
            stored = saturated_words(self._k, results) if form.output is DType.I16 else joined(results)
            results = [stored.clamp(ending.low, ending.high)]
        return unwoven(joined(results)) if self._woven else joined(results)

    def _general(self, section: _Section, terms: Sequence[Value]) -> Value:
        form, ending, total = self._form, self._ending, section.offset
        for term, factor in zip(terms, section.factors, strict=True):
            total = term.to(total.element).multiply_add(factor, total)
        if form.output.is_float:
            real = total if form.real else total.to(F32) * (127 - section.rshift << 23).view(F32)
            return encode(real.clamp(from_bits(ending.low), from_bits(ending.high)), form.output)
        result = _shift_round(total, section.rshift.to(I64), form.rounding)
        return encode(result.intrinsic("sadd.sat", ending.zero_point).clamp(ending.low, ending.high), form.output)

    def _from_bytes(self, section: _Section, terms: Sequence[Value]) -> Value:
        """Splits the total at bit 16, so that each half is one 32-bit dot product of pairs."""
        k, offset = self._k, section.offset + (1 << section.rshift.to(I64) - 1)
        lows = [factor << 16 >> 16 for factor in section.factors]
        highs = [factor - low >> 16 for factor, low in zip(section.factors, lows, strict=True)]
        low, high = (pair[0] & 0xFFFF | (pair[1] << 16 if pair[1:] else 0) for pair in (lows, highs))
        x = terms[0] | terms[1] << 16 if terms[1:] else terms[0]
        below = dot_pairs(k, (offset & 0xFFFF).to(I32), x, low)
        return dot_pairs(k, (offset >> 16).to(I32), x, high) + (below >> 16) >> (section.rshift - 16 & 31)

    def _narrow(self, section: _Section, terms: Sequence[Value]) -> Value:
        """Works on the even and the odd lanes apart, so that no lane has to move."""
        totals = []
        for parity in (0, 1):
            lanes = range(parity, LANES, 2)
            rshift = section.rshift.pick(lanes).to(I64)
            half, total = (1 << rshift).logical_shift(1), section.offset.pick(lanes)
            if self._form.rounding == "double":  # its first rounding moves the second's threshold towards zero
                half = half + ((rshift > 31).to(I64) << 30)
            if self._form.rounding == "half_up":
                total = total + half
                if self._form.bare and self._form.high:
                    total = total + (rshift.like(self._ending.zero_point) << rshift)
            for term, factor in zip(terms, section.factors, strict=True):
                if bits_of(term.element) == 64:
                    total = total + term.pick(lanes) * factor.pick(lanes).to(I64)
                else:
                    total = total + multiply_low(halves(term)[parity], halves(factor)[parity])
            if self._form.rounding != "half_up":
                total = total + half - _tie_goes_down(total, rshift, self._form.rounding)
            totals.append(total)
        if self._form.high:
            even, odd = (total.view(I32) for total in totals)
            return even.pick(((lane | 1) + lane % 2 * LANES for lane in range(LANES)), odd) >> (section.rshift & 31)
        first = section.rshift.min(32)
        return shifted_halves(totals[0], totals[1], first) >> section.rshift - first


def shifted_halves(even: Value, odd: Value, rshift: Value) -> Value:
    """32 bits of each 64-bit lane, from bit `rshift` (0 to 32) up, with the even and odd lanes back in their order."""
    low = even.logical_shift(rshift.pick(range(0, LANES, 2)).to(I64)).view(I32)
    high = (odd << (32 - rshift).pick(range(1, LANES, 2)).to(I64)).view(I32)
    return low.pick((lane + lane % 2 * LANES for lane in range(LANES)), high)


def _tie_goes_down(total: Value, rshift: Value, rounding: str) -> Value:
    if rounding == "double":
        return total.logical_shift(32) & (rshift > 31).to(I64) << 31
    down = total.logical_shift(63) if rounding == "half_away" else ~total.logical_shift(rshift)
    return down & rshift.min(1)


def _shift_round(total: Value, rshift: Value, rounding: str) -> Value:
    if rounding == "double":
        first = rshift.min(31)
        return _shift_round(_shift_round(total, first, "half_up"), rshift - first, "half_away")
    raised = total + (1 << rshift).logical_shift(1)
    return (raised if rounding == "half_up" else raised - _tie_goes_down(total, rshift, rounding)) >> rshift


def finish_panels(k: Builder, form: Form) -> None:
    """As `finish_rows` for BATCH whole panels side by side, whose sums lie `pitch` bytes apart."""
    sums, targets, rows, column, pitch, section, record = k.arguments
    ending, kind = Reader(k, record).take(Ending), vector(form.term_type)
    finish = Finisher(k, form, ending, [section + index * ending.step for index in range(BATCH)])
    for row in k.nonempty_range(0, rows):
        batch = ([k.load(sums + index * pitch + row * (bits_of(kind) // 8), kind)] for index in range(BATCH))
        k.store(k.load(targets + row * WORD) + column, finish(*batch))


def finish_rows(k: Builder, form: Form) -> None:
    """Finishes `rows` vectors at `sums`, and stores `count` lanes of each at `column` bytes past its target."""
    sums, targets, rows, column, count, section, ending = k.arguments
    finish = Finisher(k, form, Reader(k, ending).take(Ending), [section])
    kind = vector(form.term_type)
    size, batch = bits_of(kind) // 8, max(k.isa.batch, 2)
    batched = (count >= LANES).select(rows // batch * batch, 0)
    for top in k.range(0, batched, batch):
        addresses = [k.load(targets + (top + row) * WORD) + column for row in range(batch)]
        results = finish(*([k.load(sums + (top + row) * size, kind)] for row in range(batch)))
        for address, result in zip(addresses, results.split(batch), strict=True):
            k.store(address, result)
    for row in k.range(batched, rows):
        store_strided(k, k.load(targets + row * WORD) + column, finish([k.load(sums + row * size, kind)]), count)
