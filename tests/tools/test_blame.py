import math

import numpy as np
import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, calibrated, small_cnn, tpu
from tests.planted import chain, pictures, plain_int8, with_outlier
from torch_tpu.diagnostics import blame


def decibels(expected, actual):
    return 20 * math.log10(expected.norm() / (actual - expected).norm())


def layers_of(compiled, *args):
    return {layer.name: layer for layer in torch_tpu.compare(compiled, *args).layers}


@pytest.mark.parametrize("at", [1, 2, 4])
@pytest.mark.parametrize("fault", ["weights", "output"])
def test_blame_names_the_planted_layer(fault, at):
    x = pictures()
    comparison = torch_tpu.compare(plain_int8(with_outlier(fault, at), x), x)
    assert comparison.blame[0].name == f"conv{at}"
    assert comparison.blame[0].share > 0.5
    assert sum(layer.share for layer in comparison.layers) == pytest.approx(1)
    assert f"conv{at} (conv, int8) causes" in str(comparison)


def test_later_layers_inherit_the_error_and_add_little():
    x = pictures()
    layers = layers_of(plain_int8(with_outlier("weights"), x), x)
    assert layers["conv2"].added_db < 10 < 30 < layers["conv2"].inherited_db
    assert all(layers[name].inherited_db < 10 < 30 < layers[name].added_db for name in ("conv3", "conv4", "conv5"))


def test_the_split_agrees_with_eager_on_the_devices_own_inputs():
    model, x = chain(3), pictures()
    compiled = plain_int8(model, x)
    steps = [op.output.type.scale for op in torch_tpu.export(compiled, x).ops]
    unrounded = [torch_tpu.export(compiled, x, cut_at=name)(x) for name in ("relu0", "relu1")]
    first, second = ((y / step).round().clamp(0, 255) * step for y, step in zip(unrounded, steps, strict=False))
    with torch.no_grad():
        exact, inherited = model[:4](x), model[2:4](first)
        alone = exact + second - inherited
        layer = layers_of(compiled, x)["conv1"]
        assert layer.inherited_db == pytest.approx(decibels(exact, inherited), abs=0.05)
        assert layer.added_db == pytest.approx(decibels(exact, alone), abs=0.05)
        assert layer.effect_db == pytest.approx(decibels(model(x), model[4:](alone)), abs=0.05)


def test_a_bad_layer_that_hardly_reaches_the_output_is_not_blamed():
    model = Model(lambda m, x: m.main(x) + 1e-4 * m.side(x), main=chain(2), side=with_outlier("weights"))
    comparison = torch_tpu.compare(plain_int8(model, x := pictures()), x)
    assert min(comparison.layers, key=lambda layer: layer.added_db).name == "side.conv2"
    assert not comparison.blame[0].name.startswith("side")


def test_clipped_unused_and_dead_ranges_are_shown():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval(), torch.rand(512, 8)
    compiled = plain_int8(model, x)
    assert layers_of(compiled, x)["input_0"].clipped == 0
    assert layers_of(compiled, 2 * x)["input_0"].clipped == pytest.approx((2 * x > 1.002).numpy().mean(), abs=0.002)
    assert layers_of(compiled, x / 4)["input_0"].unused == pytest.approx(0.75, abs=0.01)
    assert layers_of(compiled, x * torch.tensor([1e-3] * 2 + [1] * 6))["input_0"].dead == 0.25
    assert "of its values are clipped" in str(torch_tpu.compare(compiled, 2 * x))


def test_past_the_limit_only_the_layers_that_add_most_are_followed(monkeypatch):
    monkeypatch.setattr(blame, "MAX_EFFECTS", 2)
    comparison = torch_tpu.compare(plain_int8(with_outlier("weights"), x := pictures()), x)
    assert [layer.effect_db is not None for layer in comparison.blame] == [True] * 2 + [False] * 5
    assert comparison.blame[0].name == "conv2"


def test_blame_passes_through_a_host_op():
    model = Model(lambda m, x: m.after(m.before(x).cummax(-1).values), before=with_outlier("weights"), after=chain(1))
    with pytest.warns(UserWarning, match="host"):
        compiled = plain_int8(model, x := pictures())
        compiled(x)
    assert torch_tpu.compare(compiled, x).blame[0].name == "before.conv2"


def test_figures_are_defined_for_zeros_and_integer_outputs():
    model = Model(lambda m, x: (m.net(x).argmax(1), torch.relu(m.net(x) - 1e3)), net=small_cnn())
    comparison = torch_tpu.compare(calibrated(model, x := torch.randn(4, 3, 8, 8)), x)
    figures = [[y.cosine, y.added_db, y.inherited_db, y.effect_db, y.share, y.dead] for y in comparison.layers]
    assert figures and not np.isnan(figures).any()
    assert comparison.outputs[1].cosine == 1


def test_the_notebook_table_keeps_names_as_text():
    model = nn.Sequential()
    model.add_module("<b>x", nn.Linear(4, 4))
    page = torch_tpu.compare(tpu(model.eval(), precision="bf16"), torch.randn(2, 4))._repr_html_()
    assert "&lt;b&gt;x" in page and "<b>" not in page
