"""`export`'s pixel input, integer outputs and cuts."""

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, assert_device_equals_reference, assert_near, on_device, small_cnn
from torch_tpu.ir.errors import TpuError

MEAN, STD = torch.tensor([0.5, 0.4, 0.1]), torch.tensor([0.2, 0.3, 0.6])


def padded(own):
    """Padding must hold the normalised zero, which is no pixel's own zero."""
    conv = nn.Conv2d(3, 4, 3, padding=1)
    return Model(lambda m, x: m.conv(x if own == "nchw" else x.permute(0, 3, 1, 2)), conv=conv)


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.03), ("f32", 1e-5)])
@pytest.mark.parametrize("own", ["nchw", "nhwc"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_pixels_in_either_layout(layout, own, precision, tolerance):
    pixels, model = torch.randint(256, (2, 6, 7, 3), dtype=torch.uint8), padded(own)
    laid = {"nhwc": lambda x: x, "nchw": lambda x: x.permute(0, 3, 1, 2).contiguous()}
    x = laid[own]((pixels / 255 - MEAN) / STD)
    ports = {"pixel_input": {"mean": MEAN.tolist(), "std": STD.numpy(), "layout": layout}}
    program = torch_tpu.export(on_device(model, x, precision=precision), x, **ports)
    assert_near(program(laid[layout](pixels)), model(x).detach(), tolerance)
    if precision == "int8":
        assert_device_equals_reference(program, laid[layout](pixels))


def test_integer_outputs_are_the_floats_rounded(tmp_path):
    x = torch.randn(4, 3, 8, 8)
    compiled = on_device(small_cnn(), x)
    torch_tpu.export(compiled, x, integer_outputs=True).save(tmp_path / "p.tpu")
    program = torch_tpu.load(tmp_path / "p.tpu")
    (port,), y = program.outputs, program(x)
    assert not y.is_floating_point()
    assert ((y.float() - port.zero_point) * port.scale - compiled(x)).abs().max() <= 0.51 * port.scale


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.03), ("f32", 1e-5)])
@pytest.mark.parametrize("depth", [1, 2, 3], ids=["before the norm", "before the ReLU", "after it"])
def test_cuts_give_the_modules_results(depth, precision, tolerance):
    x, model = torch.randn(1, 3, 8, 8), small_cnn()
    program = torch_tpu.export(on_device(model, x, precision=precision), x, cut_at=[f"stem.{depth - 1}", "block"])
    with torch.no_grad():
        assert_near(list(program(x).values()), [model.stem[:depth](x), model.block(model.stem(x))], tolerance)


@pytest.mark.parametrize(
    ("ports", "message"),
    [
        ({"pixel_input": {"std": 0}}, "above zero"),
        ({"pixel_input": {"mean": [1, 2]}}, "one number or 3"),
        ({"pixel_input": {"layout": "hwc"}}, "nhwc"),
        ({"pixel_input": {"means": 0.5}}, "'mean'"),
        ({"pixel_input": True}, "Pass"),
        ({"integer_outputs": True}, "held in float"),
        ({"cut_at": "stme"}, "'stem'"),
    ],
)
def test_what_cannot_be_exported_is_explained(ports, message):
    x = torch.randn(1, 3, 8, 8)
    with pytest.raises(TpuError, match=message):
        torch_tpu.export(on_device(small_cnn(), x, precision="f32"), x, **ports)
