"""Small models on which other quantising compilers have given wrong numbers with no error."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_tpu
from tests.harness import Model, assert_device_equals_reference, assert_near, calibrated, check, kinds, on_device, tpu
from torch_tpu import Target, TpuError

both = pytest.mark.parametrize("precision", ["f32", "int8"])


# A rewrite that skips a precondition


@both
def test_batch_norm_is_not_folded_into_a_conv_with_another_reader(precision):
    model = Model(lambda m, x: (m.bn(y := m.conv(x)), y.relu()), conv=nn.Conv2d(3, 4, 3), bn=nn.BatchNorm2d(4))
    check(model, torch.randn(2, 3, 6, 6), precision=precision)


@both
@pytest.mark.parametrize(("groups", "outputs"), [(2, 4), (1, 4), (4, 4), (1, 6), (2, 6), (4, 8)])
def test_batch_norm_folds_into_a_transposed_conv_by_its_output_channels(groups, outputs, precision):
    layers = nn.Sequential(nn.ConvTranspose2d(4, outputs, 3, groups=groups), nn.BatchNorm2d(outputs))
    model = Model(lambda m, x: m.layers(x), layers=layers)
    assert kinds(check(model, torch.randn(2, 4, 5, 5), precision=precision)) == ["conv"]


@both
def test_a_zero_pad_wins_a_max_pool_of_negative_values(precision):
    model, x = Model(lambda m, x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 3)), -torch.rand(1, 2, 7, 7) - 1
    y = check(model, x, precision=precision)(x)
    assert (y[..., 0, :] == 0).all()
    assert (y[..., 1, 1] < -0.9).all()


@pytest.mark.parametrize("scheme", ["symmetric", "power_of_two", "asymmetric"])
def test_a_fused_relu_survives_as_a_clamp(scheme):
    model = Model(lambda m, x: m.second(m.first(x).relu()), first=nn.Linear(8, 16), second=nn.Linear(16, 4))
    program = check(model, torch.randn(32, 8), scheme=scheme)
    assert kinds(program) == ["conv", "conv"]
    assert program.ops[0].epilogue.clamp[0] == program.ops[0].output.type.zero_point


# An argument that nobody reads


@both
@pytest.mark.parametrize("op", [torch.add, torch.sub, torch.rsub])
def test_alpha_is_applied(op, precision):
    model = Model(lambda m, x, y: op(m.conv(x), y, alpha=0.5), conv=nn.Conv2d(3, 3, 1))
    check(model, torch.randn(2, 3, 4, 4), torch.randn(2, 3, 4, 4), precision=precision)


@both
@pytest.mark.parametrize(("padding", "corner"), [(0, 8), (1, 6)])
def test_overhang_never_counts_in_an_average(padding, corner, precision):
    model, x = Model(lambda m, x: F.avg_pool2d(x, 2, 2, padding, ceil_mode=True)), torch.arange(9.0).view(1, 1, 3, 3)
    assert check(model, x, precision=precision)(x)[0, 0, -1, -1].item() == pytest.approx(corner, abs=0.02)


@both
@pytest.mark.parametrize("align_corners", [False, True])
def test_align_corners_is_applied(align_corners, precision):
    model = Model(lambda m, x: m.up(x), up=nn.Upsample(scale_factor=2, mode="bilinear", align_corners=align_corners))
    check(model, torch.randn(1, 2, 4, 5), precision=precision, tolerance=0.01 if precision == "int8" else None)


@both
def test_output_padding_is_applied(precision):
    model, x = Model(lambda m, x: m.up(x), up=nn.ConvTranspose2d(2, 2, 3, 2, 1, 1)), torch.randn(1, 2, 28, 28)
    assert check(model, x, precision=precision)(x).shape == (1, 2, 56, 56)


# A degenerate range


@pytest.mark.parametrize("scheme", ["asymmetric", "symmetric", "power_of_two"])
def test_a_row_of_zeros_gives_its_bias(scheme):
    model, x = Model(lambda m, x: m.linear(x), linear=nn.Linear(64, 32)), torch.randn(8, 64)
    model.linear.weight.data[5] = 0
    y = check(model, x, scheme=scheme)(x)
    torch.testing.assert_close(y[:, 5], model.linear.bias.data[5].expand(8), rtol=1e-3, atol=0)


@pytest.mark.parametrize("last", [True, False])
def test_a_batch_norm_weight_of_zero_gives_its_bias(last):
    after = nn.Identity() if last else nn.MaxPool2d(2)
    model = Model(lambda m, x: m.after(m.bn(m.conv(x))), conv=nn.Conv2d(3, 4, 3), bn=nn.BatchNorm2d(4), after=after)
    model.bn.weight.data[2] = 0
    x = torch.randn(2, 3, 6, 6)
    y = check(model, x)(x)[:, 2]
    torch.testing.assert_close(y, model.bn.bias.data[2].expand(y.shape), rtol=0, atol=1e-3)


def _right_or_refused(model, inputs, layer, tolerance=0.1):
    try:
        y = on_device(model, *inputs, precision="auto")(*inputs)
    except TpuError as error:
        assert layer in str(error)
    else:
        assert_near(y, model(*inputs), tolerance)


@pytest.mark.parametrize("gap", [1e-1, 1e-2, 1e-4, 1e-6])
def test_a_difference_of_near_equal_convs_is_right_or_refused(gap):
    model = Model(lambda m, x: torch.relu(m.a(x) - m.b(x)), a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(3, 4, 3))
    model.b.load_state_dict({name: x * (1 + gap * torch.randn_like(x)) for name, x in model.a.state_dict().items()})
    _right_or_refused(model, [torch.randn(2, 3, 8, 8)], "sub", tolerance=0.25)


@pytest.mark.parametrize("ratio", [1e-12, 1e12])
def test_an_extreme_scale_ratio_is_right_or_refused(ratio):
    model = Model(lambda m, x, y: m.out(m.a(x) + m.b(y)), a=nn.Linear(8, 8), b=nn.Linear(8, 8), out=nn.Linear(8, 4))
    _right_or_refused(model, [torch.randn(16, 8), torch.randn(16, 8) * ratio], "add")


@pytest.mark.parametrize("layer", [lambda: nn.Conv2d(1, 1, 3, padding=1), lambda: nn.AvgPool2d(3, 1, 1)])
@pytest.mark.parametrize("low", [0, -2, 3])
def test_padding_holds_the_zero_point(layer, low):
    check(Model(lambda m, x: m.layer(x), layer=layer()), torch.rand(2, 1, 6, 6) * 6 + low, tolerance=0.01)


@pytest.mark.parametrize("reader", [nn.Identity, lambda: nn.Conv2d(4, 4, 1, groups=4, bias=False)])
@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_neither_part_of_a_concat_is_clipped_or_lost(reader, precision):
    model = Model(lambda m, x, y: m.reader(torch.cat([x, 100 * y], 1)), reader=reader())
    inputs = torch.randn(2, 2, 6, 6), torch.randn(2, 2, 6, 6)
    y = on_device(model, *inputs, precision=precision)(*inputs)
    assert_near(y.split(2, 1), model(*inputs).split(2, 1), 0.03)


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo().min, -1e4])
@pytest.mark.parametrize("constant", [False, True])
def test_masked_attention_weights_are_exactly_zero(masked, constant):
    hidden = torch.ones(6, 6).triu(1).bool()
    mask = torch.zeros(6, 6).masked_fill(hidden, masked)
    model = Model(lambda m, q, k, given=None: torch.softmax(q @ k.mT + (m.mask if given is None else given), -1))
    model.register_buffer("mask", mask)
    inputs = torch.randn(2, 6, 4), torch.randn(2, 6, 4), *([] if constant else [mask])
    compiled = tpu(model, fallback="error")
    with torch_tpu.calibrate(compiled) as table:
        compiled(*inputs)
    y = compiled(*inputs)
    assert (y[:, hidden] == 0).all()
    assert_near(y, model(*inputs), 0.05)
    assert min(entry.seen.minimum for entry in table._contents.entries.values()) > -100


@pytest.mark.parametrize("method", ["auto", "minmax", "percentile", "kl", "mse", "cosine"])
def test_the_order_of_batches_does_not_change_the_table(method, tmp_path):
    model = Model(lambda m, x: m.b(m.a(x).relu()), a=nn.Linear(8, 8, bias=False), b=nn.Linear(8, 4))
    zeros, noise = torch.zeros(16, 8), torch.randn(16, 8)
    for name, batches in (("first", (zeros, zeros, noise)), ("second", (noise, zeros, zeros))):
        with torch_tpu.calibrate(compiled := tpu(model), method=method) as table:
            for batch in batches:
                compiled(batch)
        table.save(tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_a_histogram_bin_counts_past_the_precision_of_a_float():
    compiled = tpu(Model(lambda m, x: x.sigmoid()))
    crowd, rare = torch.full((2**22,), 0.3), torch.cat([torch.linspace(1, 2, 4000), torch.tensor([15.0, 14.0])])
    with torch_tpu.calibrate(compiled, method="percentile") as table:
        for batch in (*[crowd] * 5, rare):
            compiled(batch)
    entry = next(entry for key, entry in table._contents.entries.items() if "input" in key)
    histogram = entry.seen.histogram
    assert histogram.counts.max() == 5 * 2**22 > 2**24
    above = round((5 * 2**22 + len(rare)) * 1e-4)
    assert abs(entry.range.high - np.sort(rare.numpy())[-above]) <= 2.0**histogram.exponent


def test_nan_in_a_batch_is_named_and_keeps_the_previous_table():
    model, x = Model(lambda m, x: m.linear(x), linear=nn.Linear(4, 4)), torch.randn(8, 4)
    compiled = calibrated(model, x)
    before = compiled(x)
    with pytest.raises(TpuError, match=r"input_0 holds NaN in calibration batch 2"), torch_tpu.calibrate(compiled):
        compiled(x * 50)
        compiled(x.index_fill(0, torch.tensor(3), math.nan))
    assert torch.equal(compiled(x), before)


# A schedule that changes numbers


@pytest.mark.parametrize(
    ("rounding", "expected"), [("half_up", 11), ("half_away", 11), ("half_even", 11), ("double", 12)]
)
def test_double_rounding_differs_from_one_rounding(rounding, expected):
    from torch_tpu.device_sim import reference
    from torch_tpu.device_sim.device import Device
    from torch_tpu.ir import ops
    from torch_tpu.ir.epilogue import Requant
    from torch_tpu.ir.graph import Graph, Port
    from torch_tpu.ir.tensors import DType, Tensor, TensorType
    from torch_tpu.lowering.planning import plan

    x, y = (Tensor(name, (1,), TensorType(DType.I32, 1.0, 0, -(2**15), 2**15)) for name in "xy")
    numbers = np.array([[1583594044]], np.int32), np.zeros(1, np.int64), np.array([40], np.int32)
    op = ops.WeightedSum(name="y", inputs=(x,), outputs=(y,), epilogue=Requant(*numbers, rounding, (-128, 127)))
    graph = Graph((Port("x", x, (1,), (0,), "int32"),), (op,), (Port("y", y, (1,), (0,), "int32"),))
    arrays = [np.array([7984], np.int32)]
    assert reference.run(graph, arrays)[0] == Device(plan(graph, Target.preset("tiny"))).run(arrays)[0] == expected


def test_a_channel_does_not_depend_on_how_many_follow_it():
    wide, narrow, x = nn.Conv2d(5, 8, 1).eval(), nn.Conv2d(5, 7, 1).eval(), torch.randn(1, 5, 9, 9)
    narrow.load_state_dict({name: value[:7] for name, value in wide.state_dict().items()})
    assert torch.equal(check(wide, x)(x)[:, :7], check(narrow, x)(x))


def test_local_memory_changes_no_byte_or_the_error_gives_the_size_needed():
    conv, x = nn.Conv2d(8, 8, 3, padding=1).eval(), torch.randn(1, 8, 36, 36)
    with torch_tpu.calibrate(roomy := tpu(conv)) as table:
        roomy(x)
    needs, fitted = [], []
    for size in (64, 128, 256, 512, *range(1024, 9000, 1111), 20_000, 40_000):
        compiled = tpu(conv, calibration=table, target=replace(Target.preset("tiny").with_local_memory(size), lanes=4))
        try:
            assert torch.equal(compiled(x), roomy(x))
            assert_device_equals_reference(torch_tpu.export(compiled, x), x)
            fitted.append(size)
        except TpuError as error:
            needs.append(str(error))
    assert len(fitted) > 6
    assert needs
    assert all("bytes" in message and any(map(str.isdigit, message)) for message in needs)


# The call contract


def _add_in_place(m, x, y):
    x += y
    return x


@pytest.mark.parametrize("precision", ["f32", "int8", "bf16"])
def test_an_input_that_is_added_to_changes_once_a_call(precision):
    x, y = torch.randn(3, 4), torch.randn(3, 4)
    compiled, expected = on_device(Model(_add_in_place), x, y, precision=precision), x.clone()
    for _ in range(3):
        assert compiled(x, y) is x
        torch.testing.assert_close(x, expected.add_(y))


@both
def test_an_in_place_first_layer_changes_its_input_exactly(precision):
    model, x = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(4, 4)).eval(), torch.randn(3, 4)
    compiled, expected = on_device(model, x, precision=precision), x.clone()
    assert_near(compiled(x), model(expected), 0.05)
    assert torch.equal(x, expected)


def test_an_in_place_relu_changes_its_input_during_calibration_too():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)).eval(), torch.randn(3, 4)
    expected = x.relu()
    with torch_tpu.calibrate(compiled := tpu(model)):
        compiled(x)
    assert torch.equal(x, expected)


def test_two_instances_of_one_class_have_their_own_program_and_calibration():
    models = [nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)).eval() for _ in range(3)]
    inputs = torch.randn(16, 8) * 0.5, torch.randn(16, 8) * 300, torch.randn(16, 8)
    compiled = [calibrated(models[0], inputs[0]), calibrated(models[1], inputs[1]), tpu(models[2])]
    for _ in range(2):
        for model, run, x, tolerance in zip(models, compiled, inputs, (0.03, 0.03, 1e-5), strict=True):
            assert_near(run(x), model(x), tolerance)


@pytest.mark.filterwarnings("ignore:torch_tpu. the weights have changed")
@both
def test_the_next_call_uses_changed_weights(precision):
    model, x = nn.Linear(8, 4).eval(), torch.randn(16, 8)
    compiled = on_device(model, x, precision=precision)
    compiled(x)
    with torch.no_grad():
        model.weight.mul_(2)
    assert_near(compiled(x), model(x), 0.02)
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    assert_near(compiled(x), model(x), 0.02)


LAYOUTS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: F.pad(x.repeat_interleave(2, 3), (0, 0, 2, 1))[:, :, 2:-1, ::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "transposed": lambda x: x.mT,
    "empty": lambda x: x[:0],
}


@both
@pytest.mark.parametrize("channels", [1, 3])
def test_any_layout_gives_what_the_contiguous_tensor_does(channels, precision):
    model = nn.Sequential(nn.Conv2d(channels, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2)).eval()
    x = torch.randn(2, channels, 5, 5)
    compiled = on_device(model, torch.cat([x, x.mT]), precision=precision)
    for layout in LAYOUTS.values():
        given = layout(x)
        assert torch.equal(compiled(given), compiled(given.clone(memory_format=torch.contiguous_format)))
        assert_near(compiled(given), model(given), 0.05)


def test_an_input_that_is_returned_is_exact():
    model, x = Model(lambda m, x: (x, m.conv(x)), conv=nn.Conv2d(3, 4, 1)), torch.randn(2, 3, 4, 4)
    assert on_device(model, x)(x)[0] is x
    assert torch.equal(check(model, x)(x)[0], x)


def test_a_tensor_that_is_returned_twice_is_one_tensor():
    model, x = Model(lambda m, x: (y := m.conv(x), y), conv=nn.Conv2d(3, 4, 1)), torch.randn(2, 3, 4, 4)
    first, second = on_device(model, x)(x)
    assert first is second
    assert torch.equal(*check(model, x)(x))


@both
def test_a_product_with_a_comparison_is_lowered(precision):
    y = torch.linspace(-1, 2, 31).view(1, -1) + 0.05
    check(Model(lambda m, y: y * (y > 0.5)), y, precision=precision)


def test_an_op_that_cannot_be_lowered_is_reported_with_its_source_line():
    def forward(m, y):
        return y.cumprod(1)

    (op,) = torch_tpu.explain(tpu(Model(forward)), torch.randn(2, 3)).host_ops
    assert op.reason == f"cumprod is not supported (test_pitfalls.py:{forward.__code__.co_firstlineno + 1})"
