"""Assigning to parts of a tensor is as good as joining the parts, by whatever route."""

import random

import pytest
import torch
from torch import nn

import torch_tpu
from tests.fx_passes.passes import calls, rewritten
from tests.harness import Model, assert_near, calibrated
from tests.integers import calibrated_on, decibels, in_integers
from torch_tpu.fx_passes.resolve_writes import resolve_writes

CELLS = torch.stack(torch.meshgrid(torch.arange(10.0), torch.arange(10.0), indexing="xy"), -1)
CHANNEL = torch.arange(8)
PARTS = (slice(0, 2), slice(2, 4), slice(4, 8))


def centres(y):
    return (y + CELLS) * 32


def sizes(y):
    return y.exp() * 32


STEPS = list(zip(PARTS, (centres, sizes, torch.sigmoid), strict=True))[::-1]


def by_cat(y):
    return torch.cat([step(y[..., part]) for part, step in STEPS[::-1]], -1)


def assigning(place):
    def decode(y):
        for part, step in STEPS:
            y[..., place(part)] = step(y[..., place(part)])
        return y

    return decode


def functionally(write):
    def decode(y):
        for part, step in STEPS:
            y = write(y, CHANNEL[part], step(y[..., part]))
        return y

    return decode


def in_place(y):
    y[..., 4:].sigmoid_()
    y[..., :2].add_(CELLS).mul_(32)
    y[..., 2:4].exp_().mul_(32)
    return y


def by_strides(y):
    y[..., 4::2], y[..., 5::2] = y[..., 4::2].sigmoid(), y[..., 5::2].sigmoid()
    y[..., 0:4:2] = torch.stack([centres(y[..., :2])[..., 0], sizes(y[..., 2])], -1)
    y[..., 1] = (y[..., 1] + CELLS[..., 1]) * 32
    y[..., 3] = sizes(y[..., 3])
    return y


def into_zeros(y):
    out = torch.zeros_like(y)
    for part, step in STEPS:
        out[..., part] = step(y[..., part])
    return out


ROUTES = {
    "slices": assigning(lambda part: part),
    "lists": assigning(lambda part: CHANNEL[part].tolist()),
    "masks": assigning(lambda part: (part.start <= CHANNEL) & (part.stop > CHANNEL)),
    "in place": in_place,
    "strides": by_strides,
    "into zeros": into_zeros,
    "index_copy": functionally(lambda y, index, new: y.index_copy(3, index, new)),
    "scatter": functionally(lambda y, index, new: y.scatter(3, index.expand(new.shape), new)),
    "masked_scatter": functionally(lambda y, index, new: y.masked_scatter((CHANNEL[:, None] == index).any(1), new)),
    "slice_scatter": functionally(lambda y, index, new: y.slice_scatter(new, 3, int(index[0]), int(index[-1]) + 1)),
}


def head(decode):
    """A detector's head, with score logits near −4."""
    torch.manual_seed(0)
    conv = nn.Conv2d(6, 8, 3, padding=1)
    conv.bias.data[4:] = -4
    return Model(lambda m, x: decode(m.conv(x).permute(0, 2, 3, 1)).flatten(1, 2), conv=conv)


def images():
    return (torch.randn(2, 6, 10, 10),)


def part_decibels(model):
    torch.manual_seed(1)
    (actual,), (expected,), program = in_integers(model, images)
    return [decibels(actual[..., part], expected[..., part]) for part in PARTS], program


@pytest.fixture(scope="module")
def joined():
    return part_decibels(head(by_cat))[0]


@pytest.mark.parametrize("route", ROUTES)
def test_each_part_is_as_good_as_with_cat(route, joined, tmp_path):
    found, program = part_decibels(head(ROUTES[route]))
    assert all(ours > max(30, theirs - 1.5) for ours, theirs in zip(found, joined, strict=True)), (found, joined)
    program.to_c(tmp_path / "c")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_scatter_is_as_good_as_cat(joined, tmp_path):
    torch.onnx.export(head(ROUTES["slices"]), images(), tmp_path / "head.onnx", dynamo=False)
    assert b"ScatterND" in (tmp_path / "head.onnx").read_bytes()
    found, _ = part_decibels(torch_tpu.from_onnx(tmp_path / "head.onnx"))
    assert all(ours > max(30, theirs - 1.5) for ours, theirs in zip(found, joined, strict=True)), (found, joined)


@pytest.mark.parametrize(("precision", "step"), [("f32", 2**-20), ("f16", 2**-11), ("bf16", 2**-8)])
@pytest.mark.parametrize("route", ["slices", "strides"])
def test_a_calibrated_model_in_a_float_precision_holds_no_integers(route, precision, step):
    model, (x,) = head(ROUTES[route]), images()
    compiled = calibrated_on(model, images, 1, precision=precision)
    assert all(op.output.dtype.is_float for op in torch_tpu.export(compiled, x).ops)
    for part in PARTS:
        assert_near(compiled(x)[..., part], model(x)[..., part], 8 * step)


def test_parts_that_are_read_back_are_never_joined():
    def function(x):
        y = x.clone()
        y[:, :2] = y[:, :2].exp()
        y[:, 2:] = y[:, 2:].sigmoid()
        return y[:, :2] * 2, y[:, 3] + 1

    assert "cat" not in calls(rewritten([resolve_writes], function, torch.randn(3, 5)))


def test_a_users_own_cat_and_masks_are_left_alone():
    def function(x):
        return torch.cat([x, x.exp()], 1).view(3, 2, 5).mT.flatten(1)[:, :4], x.tril()

    x = torch.randn(3, 5)
    assert calls(rewritten([resolve_writes], function, x)) == calls(rewritten([], function, x))


def test_a_choice_by_channel_becomes_a_join():
    graph = rewritten([resolve_writes], lambda x: torch.where(CHANNEL < 3, x * 99, x.sigmoid()), torch.randn(3, 8))
    assert "where" not in calls(graph)


def random_place(rng, shape):
    def along(size):
        start = rng.randrange(size)
        return rng.choice([slice(None), slice(start, None, rng.randint(1, 3)), slice(0, start + 1), start])

    if rng.random() < 0.2:
        return torch.rand(shape[: rng.randint(1, len(shape))]) < 0.5
    place = [along(size) for size in shape]
    if rng.random() < 0.3:
        place[-1] = rng.sample(range(shape[-1]), 2)
    return tuple(place)


@pytest.mark.parametrize("seed", range(40))
def test_random_writes_through_random_views_keep_eagers_values(seed):
    rng, x = random.Random(seed), torch.randn(2, 40, 6)
    views = [lambda y: y, lambda y: y.permute(2, 0, 1), lambda y: y.view(8, 10, 6), lambda y: y[:, 1:].mT]
    steps = [torch.exp, lambda v: v.flip(-1) if v.ndim else v, lambda v: v.sum() / 99, lambda _: 3.0]
    writes = [(view, random_place(rng, view(x).shape), rng.choice(steps)) for view in rng.choices(views, k=4)]
    read = random_place(rng, x.shape)

    def function(x):
        y = x / 9
        for view, place, step in writes:
            view(y)[place] = step(view(y)[place])
        return y, y[read] * 2

    rewritten([resolve_writes], function, x)


def test_what_is_computed_from_a_constant_that_was_written_is_a_constant():
    model, x = Model(lambda m, x: (x * 2)[1, ::2].fill_(0.5) * torch.tensor([3.0, 5.0]) + x[:, :2]), torch.randn(3, 4)
    assert torch.allclose(calibrated(model, x, precision="int16")(x), model(x), atol=1e-3)
