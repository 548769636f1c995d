"""The centred cosine sees what an offset or a loud part hides, and passes what is healthy."""

import numpy as np
import pytest

from torch_tpu.diagnostics.similarity import centred_cosine, similarity


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def rounded(x, levels=255):
    step = (max(x.max(), 0) - min(x.min(), 0)) / levels
    return np.rint(x / step) * step


@pytest.mark.parametrize("shape", [(1, 1000), (16, 1000), (32, 10), (2, 12, 500)])
def test_on_logits_it_is_the_mean_cosine_of_the_samples_about_their_means(shape):
    x = 2 * normal(*shape) - 9 + 3 * normal(*shape[:-1], 1, seed=1)
    y = x + 0.3 * normal(*shape, seed=2)
    rows = zip(x.reshape(-1, shape[-1]), y.reshape(-1, shape[-1]), strict=True)
    found = centred_cosine(x, y)
    assert found.cosine == pytest.approx(np.mean([np.corrcoef(a, b)[0, 1] for a, b in rows]), abs=2e-3)
    assert found.part == ""


@pytest.mark.parametrize(
    ("shape", "index", "name"),
    [
        ((1, 84, 100), np.s_[:, 4:], "[:, 4:84, :]"),
        ((2, 3, 8, 8, 5), np.s_[..., 4], "[:, :, :, :, 4]"),
        ((1, 18, 6, 6), np.s_[:, 2::3], "[:, 2:18:3, :, :]"),
        ((1, 50, 9), np.s_[..., [1, 2, 6]], "[:, :, [1, 2, 6]]"),
        ((6, 40), np.s_[3:], "[3:6, :]"),
        ((1, 14), np.s_[:, 4:], "[:, 6:14]"),
        ((90,), np.s_[30:60], "[32:58]"),
    ],
)
def test_loud_boxes_do_not_hide_dead_scores(shape, index, name):
    x = 300 + 100 * normal(*shape)
    x[index] = sigmoid(normal(*shape, seed=1) - 4)[index]
    assert similarity("", x, rounded(x)).cosine > 0.9999
    assert centred_cosine(x, rounded(x)) == (0, name)
    healthy = rounded(x)
    healthy[index] = rounded(x[index])
    assert centred_cosine(x, healthy).cosine > 0.999


def test_a_part_of_a_part_is_found_along_another_axis():
    x = normal(2, 12, 40)
    x[:, :4] *= 1e4
    x[:, 4:, 30:] *= 1e-3
    y = x.copy()
    y[:, 4:, 30:] = 0
    assert centred_cosine(x, y) == (0, "[:, 4:12, 30:40]")


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_masks_fill_hides_nothing(fill):
    masked, x = normal(4, 64, seed=1) > 0.5, normal(4, 64)
    expected = np.where(masked, fill, x)
    assert centred_cosine(expected, np.where(masked, fill, 0.5)).cosine == 0
    assert centred_cosine(expected, np.where(masked, fill, rounded(x))).cosine > 0.999
    assert centred_cosine(expected, np.where(masked, 0, x)).cosine == 0


def test_an_offset_hides_nothing_and_is_itself_judged():
    x = 100 + 0.1 * normal(4, 32)
    assert centred_cosine(x, np.full_like(x, 100)).cosine == 0
    assert centred_cosine(x, x - 100).cosine < 0.75


def idle_channels():
    x = normal(2, 16, 8, 8)
    x[:, 3] = (x[:, 3] - 1.5) / 100
    x[:, 9] = -1
    return np.maximum(x, 0)


HEALTHY = {
    "probabilities": softmax(6 * normal(8, 200)),
    "absent classes": softmax(normal(2, 40, 100) - 20 * (np.arange(100) > 30)),
    "log probabilities": np.log(softmax(normal(32, 10) + 15 * np.eye(10)[np.arange(32) % 10])),
    "idle channels": idle_channels(),
    "constant": np.full((4, 16), 0.3),
    "constant part": np.concatenate([100 * normal(8, 16), np.full((8, 16), 0.3), np.zeros((8, 4))], 1),
    "few quiet values": np.concatenate([100 * normal(1, 30), normal(1, 2) / 100], 1),
    "nothing detected": np.concatenate([100 * normal(1, 4, 50), sigmoid(normal(1, 20, 50) - 14)], 1),
    "two logits": np.array([[3.0, 3.001]]),
    "scalar": np.array(2.5),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_eight_bits_pass_where_nothing_that_matters_is_lost(name):
    assert centred_cosine(HEALTHY[name], rounded(HEALTHY[name]) * 1.001).cosine > 0.995


def test_odd_outputs_are_treated_as_by_the_plain_cosine():
    x = normal(4, 8)
    assert centred_cosine(x, x.T).cosine == centred_cosine(x, x * np.nan).cosine == 0
    assert centred_cosine(0 * x, x).cosine == 0
    assert centred_cosine(0 * x, 0 * x).cosine == centred_cosine(x[:0], x[:0]).cosine == 1
    assert centred_cosine(np.arange(10), np.arange(10).clip(0, 8)).cosine == 0.9
