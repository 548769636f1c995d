"""How far a program's outputs may be from eager's, derived from the steps of its precision.

A rounding anywhere moves an output about as much as rounding the output itself would, or as much as rounding the inputs
does in eager, whichever is more. A program's roundings are independent, so their effects add as squares. The steps are
those that the precision promises, never the scales that the quantiser chose, so a poor scale cannot excuse itself.
"""

import math

import torch
from torch.utils._pytree import tree_leaves

from tests.harness import clones

# One step as a share of the largest magnitude. Sixteen bits cover twice that; a float's is at most its epsilon.
ACTIVATION_STEP = {"int8": 2 / 255, "w4a8": 2 / 255, "int16": 2 / 32767, "f16": 2**-10, "bf16": 2**-7, "f32": 2**-21}
WEIGHT_STEP = {**ACTIVATION_STEP, "int8": 1 / 127, "int16": 1 / 127, "w4a8": 1 / 7}
_TRIALS = 4


def roundings(program, precision):
    """Their root sum of squares, in activation steps."""
    ops = [op for top in program.ops for op in (top.body.ops if top.kind == "scan" else [top])]
    weights = sum(op.kind == "conv" for op in ops) * (WEIGHT_STEP[precision] / ACTIVATION_STEP[precision]) ** 2
    return math.sqrt(1 + sum(not op.copies for op in ops) + weights)


def assert_within_steps(actual, model, inputs, seen, program, precision):
    """`seen` are the inputs of calibration, whose ranges set the steps."""
    step, count = ACTIVATION_STEP[precision], roundings(program, precision)

    def outputs(given):
        with torch.no_grad():
            return tree_leaves(model(*clones(given)))

    def largest(samples):
        return [max(float(x.abs().max()) for x in column) for column in zip(*samples, strict=True)]

    def nudged():
        pairs = zip(inputs, largest([inputs, *seen]), strict=True)
        return [x + (torch.rand_like(x) - 0.5) * step * size if x.is_floating_point() else x for x, size in pairs]

    expected, trials = outputs(inputs), [outputs(nudged()) for _ in range(_TRIALS)]
    sizes = largest([[y.double() for y in each] for each in (expected, *map(outputs, seen))])
    for got, want, size, *others in zip(tree_leaves(actual), expected, sizes, *trials, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.is_floating_point():
            one = max(step * size / 2, *(float((other - want).abs().max()) for other in others))
            torch.testing.assert_close(got, want, rtol=0, atol=2 * count * one)  # a rare worst case is twice the usual
            assert (got - want).square().mean().sqrt() <= count * one / math.sqrt(3)  # errors even within ±one
        else:
            assert (got != want).sum() <= sum((other != want).sum() for other in others)
