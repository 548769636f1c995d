"""Holds a model to a signal-to-noise ratio on samples that calibration never saw, in integers and in C."""

import math

import torch
from torch.utils._pytree import tree_leaves

import torch_tpu
from tests.harness import assert_device_equals_reference, clones, without_dynamo

_COPIES = ("reshape", "strided", "concat", "gather")


def decibels(actual, expected):
    """The signal-to-noise ratio, about the mean."""
    actual, expected = actual.double(), expected.double()
    noise = (actual - expected).square().mean().item()
    return 10 * math.log10(max(expected.var(correction=0).item(), 1e-300) / noise) if noise else math.inf


def calibrated_on(model, draw, samples=8, compiler=without_dynamo, **options):
    """`draw` gives a fresh tuple of inputs each time."""
    compiled = compiler(model, fallback="error", **options)
    with torch_tpu.calibrate(compiled):
        for _ in range(samples):
            compiled(*draw())
    return compiled


def in_integers(model, draw, **options):
    """The device's outputs and eager's on a fresh sample, and the program, which does no arithmetic in float."""
    compiled, inputs = calibrated_on(model, draw, **options), draw()
    program = torch_tpu.export(compiled, *clones(inputs))
    computing = [op for op in program.ops if op.kind not in _COPIES and not (op.kind == "resample" and op.depth == 1)]
    assert not [op.name for op in computing if any(x.dtype.is_float for x in op.inputs)]
    assert_device_equals_reference(program, *clones(inputs))
    with torch.no_grad():
        return tree_leaves(compiled(*clones(inputs))), tree_leaves(model(*clones(inputs))), program
