"""Integer arithmetic and computed indices run on the device, exactly."""

import pytest
import torch
from torch.nn import functional as F

import torch_tpu
from tests.harness import Model, assert_device_equals_reference, kinds, without_dynamo

TABLE = torch.arange(60).view(5, 4, 3) ** 2 - 99

ARITHMETIC = {
    "products": lambda a, b: (a * 7, a * b, a * torch.arange(9), (a > 0) * b, a.clamp(-99, 99) ** 3, a * 2**31),
    "sums of products": lambda a, b: ((a * 9 - b).sum(1), (a * b).amax(0), torch.cat([a * b, a]), (a * b > 5)),
    "floor division": lambda a, b: (a // 7, a // -7, a // b, 100 // b, a.abs() // 96, a // torch.arange(1, 10)),
    "truncation": lambda a, b: (torch.div(a, 7, rounding_mode="trunc"), torch.div(a, b, rounding_mode="trunc")),
    "remainders": lambda a, b: (a % 7, a % -7, a % b, a.fmod(7), a.fmod(b), torch.remainder(100, b)),
    "clamps": lambda a, b: (a.clamp(-3, 9), a.clamp(min=2), a.clamp_max(-2), a.clamp(5, 1), a.relu(), a.clamp(b)),
    "signs": lambda a, b: (-a, a.abs(), torch.maximum(a * b, a), torch.where(a > b, a * b, 3)),
    "bits": lambda a, b: (a >> 3, a << 5, a & 15),
    "overflow wraps": lambda a, b: (a.int() * 1001, a.to(torch.uint8), a.to(torch.int16) + 30000, a.char() * b.char()),
    "booleans": lambda a, b: ((a > 0) + (b > 0), (a > 0) * (b > 0), (a > 0).cumsum(1)),
    "running sums": lambda a, b: (a.cumsum(0), a.T.cumsum(-1), a.flatten().repeat(30).cumsum(0), a[0, 0].cumsum(0)),
    "position ids": lambda a, b: ((mask := a.ne(1).int()).cumsum(1).type_as(mask) * mask).long() + 1,
}
INDEXING = {
    "one axis": lambda x, i: (x[i], x[:, i], x[..., i[0]], x[:, i[0, 0].view(1)], TABLE[i], TABLE[:, i]),
    "negative": lambda x, i: (x[i - 3], x[:, -1 - i, i - 2], x.take(i - 9)),
    "several axes": lambda x, i: (x[i, i[0]], x[i, :, i], x[torch.arange(2)[:, None], i], x[:, i, [[0], [-1]]]),
    "constants apart": lambda x, i: (x[[0, 2], :, [[1], [-1]]], x + i.sum()),
    "index_select": lambda x, i: (x.index_select(1, i[0]), x.index_select(-1, i[1]), TABLE.index_select(0, i[0, 0])),
    "gather": lambda x, i: (x.gather(0, i[..., None]), x[0].gather(1, i), TABLE[:, 0].gather(1, i)),
    "rows": lambda x, i: (x[:2].gather(1, i[..., None].expand(2, 3, 3)), x[:2].take_along_dim(i[..., None], 1)),
    "writes": lambda x, i: (x.index_put((torch.arange(2), i[:, 0] - 4), x[:2, 0] * 2), x[0].scatter(1, i[:, :1], 9.0)),
    "one hot": lambda x, i: (F.one_hot(i, 4), x),
}


def exactly(function, *inputs):
    model = Model(lambda m, *x: function(*x))
    compiled = without_dynamo(model, fallback="error", precision="f32")
    torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=0, atol=0)
    program = torch_tpu.export(compiled, *inputs)
    assert_device_equals_reference(program, *inputs)
    return program


@pytest.mark.parametrize("name", ARITHMETIC)
def test_integer_arithmetic_is_exact(name, tmp_path):
    a = torch.randint(-(2**29), 2**29, (5, 9)) >> torch.randint(30, (5, 9))
    b = torch.randint(1, 2**29, (5, 9)) >> torch.randint(30, (5, 9))
    b = (b + 1) * (torch.randint(2, (5, 9)) * 2 - 1)
    a[0], a[1, :5] = b[0].sign() * 14, torch.tensor([0, 1, -7, 2**29, -(2**29)])
    exactly(ARITHMETIC[name], a, b).to_c(tmp_path / "c")


@pytest.mark.parametrize("name", INDEXING)
def test_computed_indices(name):
    exactly(INDEXING[name], torch.randn(5, 4, 3), torch.randint(3, (2, 3)))


def test_a_repeated_index_reads_whole_rows():
    program = exactly(
        lambda x, i: x.gather(1, i[..., None].repeat(1, 1, 16)), torch.randn(2, 9, 16), torch.randint(9, (2, 3))
    )
    assert program.ops[kinds(program).index("gather")].inputs[0].shape == (18, 16)


@pytest.mark.parametrize("outside", [3, -4, 2**29])
@pytest.mark.parametrize(
    "function", [lambda x, i: x.gather(1, i), lambda x, i: x[i * 0 + 1, i], lambda x, i: x.index_select(1, i[0] * 9)]
)
def test_an_index_outside_its_axis_never_reads_a_neighbour(function, outside):
    compiled, x = without_dynamo(Model(lambda m, *x: function(*x)), fallback="error"), torch.randn(4, 3)
    compiled(x, torch.zeros(2, 2, dtype=torch.int64))
    with pytest.raises(torch_tpu.TpuError, match="an index is outside"):
        compiled(x, torch.tensor([[0, outside], [0, 0]]))


def test_what_may_pass_61_bits_is_refused_with_a_remedy_that_works():
    a = torch.tensor([1, 2, 3])
    with pytest.raises(torch_tpu.TpuError, match=r"61 bits\. Clamp"):
        exactly(lambda a: a * a * a, a)
    exactly(lambda a: (b := a.clamp(0, 999)) * b * b, a)


SORTS = {
    "sort": lambda x: (
        *x.sort(stable=True),
        *x.sort(dim=0, descending=True, stable=True),
        x.argsort(dim=1, stable=True),
    ),
    "topk": lambda x: (x.topk(3).values, x.topk(1, 0, largest=False).values, x.kthvalue(2, 1).values),
    "integers": lambda x: (x > 0).sum(0).sort(descending=True, stable=True),
}


@pytest.mark.parametrize("name", SORTS)
def test_sorting_with_ties_and_infinities(name):
    x = torch.randn(4, 5, 37).mul(3).round()
    x[0, 0, :4] = torch.tensor([torch.inf, -torch.inf, -0.0, 0.0])
    exactly(SORTS[name], x)


def test_nan_sorts_last():
    x = torch.tensor([[1.0, torch.nan, -2, torch.inf, -torch.nan]])
    exactly(lambda x: (x.argsort(stable=True), x.argsort(descending=True, stable=True)), x)


def test_the_best_of_a_row_too_long_for_local_memory():
    exactly(lambda x: x.topk(50), torch.randperm(60_000).view(2, -1).float())
