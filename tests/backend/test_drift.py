"""One warning when a call is plainly unlike calibration's, and none for ordinary calls."""

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, calibrated, tpu

pytestmark = pytest.mark.filterwarnings("error:torch_tpu")
GAIN = 1.0


def net():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).eval()


def pixels(count=4):
    return torch.rand(count, 3, 16, 16)


@pytest.mark.parametrize(
    ("before", "after", "effect"),
    [
        (lambda x: x * 255, lambda x: x, "rounded away"),
        (lambda x: x, lambda x: x * 255, "clipped"),
        (lambda x: x, lambda x: (x - 0.45) / 0.225, "clipped"),
        (lambda x: (x - 0.45) / 0.225, lambda x: x * 255, "clipped"),
    ],
)
def test_inputs_on_another_scale_warn_once(before, after, effect):
    compiled = calibrated(net(), before(pixels()))
    compiled(before(pixels()))
    with pytest.warns(UserWarning, match=f"the input input spans .* {effect}") as said:
        for count in (4, 4, 1, 3):
            compiled(after(pixels(count)))
    assert len(said) == 1 and said[0].filename == __file__


def test_a_keyword_input_is_named_with_a_saved_table(tmp_path):
    model = Model(lambda m, image, depth: m.net(image) + m.net(depth), net=net())
    with torch_tpu.calibrate(compiled := tpu(model)) as table:
        compiled(pixels(), pixels())
    table.save(tmp_path / "table.json")
    with pytest.warns(UserWarning, match="the input .*depth"):
        tpu(model, calibration=tmp_path / "table.json")(pixels(), depth=pixels() * 100)


def test_ordinary_inputs_do_not_warn():
    compiled, spike = calibrated(net(), pixels() * 255), pixels() * 255
    spike[0, 0, 0, 0] = 5000
    for x in (pixels() * 255, pixels() * 30, pixels() * 330, pixels() * 0, pixels() * 0 + 255, spike, pixels(0)):
        compiled(x)


def test_a_pause_does_not_warn_if_calibration_had_some():
    loudness = torch.tensor([1, 1, 1, 0.001]).view(4, 1, 1, 1)
    calibrated(net(), torch.randn(4, 3, 16, 16) * loudness)(torch.randn(4, 3, 16, 16) * 0.001)


def test_a_float_precision_has_no_range_to_leave():
    calibrated(net(), pixels(), precision="bf16")(pixels() * 255)


@pytest.mark.parametrize("fill", [0, 1])
def test_calibration_on_one_value_warns(fill):
    with pytest.warns(UserWarning, match="held one value throughout"):
        calibrated(net(), pixels() * 0 + fill, fidelity=None)


def test_one_constant_input_among_others_does_not():
    calibrated(Model(lambda m, x, mask: m.net(x * mask), net=net()), pixels(), pixels() * 0 + 1)


def tempered():
    head = Model(lambda m, x: (m.linear(x) / m.temperature).tanh() * GAIN, linear=nn.Linear(8, 8), temperature=1.0)
    return Model(lambda m, x: m.head(x), head=head, epoch=0), torch.randn(32, 8)


def test_an_attribute_that_changed_warns_once(tmp_path):
    model, x = tempered()
    with torch_tpu.calibrate(compiled := tpu(model)) as table:
        compiled(x)
    table.save(tmp_path / "table.json")
    model.head.temperature = 0.1
    for each in (compiled, tpu(model, calibration=tmp_path / "table.json")):
        with pytest.warns(UserWarning, match=r"head.temperature is 0.1, and was 1 during") as said:
            each(x), each(x[:5])
        assert len(said) == 1


def test_so_does_a_global(monkeypatch):
    compiled = calibrated(*(pair := tempered()))
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    with pytest.warns(UserWarning, match="GAIN is 3"):
        compiled(pair[1])


def test_an_attribute_that_is_not_read_or_that_calibration_saw_vary_does_not():
    model, x = tempered()
    with torch_tpu.calibrate(compiled := tpu(model)):
        for model.head.temperature in (0.5, 2.0):
            compiled(x)
    model.epoch, model.head.temperature = 7, 1.0
    compiled(x)


def test_nor_does_a_counter_of_calls():
    def forward(m, x):
        m.calls += 1
        return m.net(x)

    compiled = calibrated(Model(forward, net=net(), calls=0), pixels())
    compiled(pixels()), compiled(pixels())
