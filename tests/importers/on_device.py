"""What it means for an imported model to run on the device as it was trained."""

import torch

import torch_tpu
from tests.harness import assert_device_equals_reference
from tests.importers.brevitas_models import values


def on_device(model, **options):
    return torch.compile(model, backend="tpu", options={"fallback": "error", **options})


def require_within_a_step(found, expected, share=0.01):
    """For quantised outputs. Brevitas and ONNX Runtime sum in float32, so a near tie may go either way."""
    for ours, theirs in zip(values(found), values(expected), strict=True):
        gaps = theirs.unique().diff()
        step = float(gaps[gaps > 1e-6].min())
        assert (ours - theirs).abs().max() <= 1.05 * step + 1e-6
        assert ((ours - theirs).abs() > step / 4).float().mean() <= share


def integer_program(compiled, *inputs):
    """The one program, with no float between its first quantise and last dequantise, and equal to the reference."""
    program = torch_tpu.export(compiled, *inputs)
    moves = ("convert", "reshape", "strided")
    floats = [op for op in program.ops if op.kind not in moves and any(x.dtype.is_float for x in op.inputs)]
    assert [op.name for op in floats if not op.name.endswith(".nudged")] == []
    assert_device_equals_reference(program, *inputs)
    return program
