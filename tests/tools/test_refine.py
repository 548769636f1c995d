import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_tpu
from tests.harness import Model, assert_device_equals_reference, calibrated, small_cnn, tpu
from torch_tpu import CalibrationTable, TpuError, refine
from torch_tpu.tools.tuning import stepping


def smooth(count, *shape):
    """Neighbouring values are alike, as in real data. On white noise, no rounding beats the nearest."""
    x = torch.randn(count, *shape)
    for axis in range(1, x.ndim):
        x = x.cumsum(axis)
    return x / x.square().mean(0).sqrt()


@torch.no_grad()
def error(compiled, model, x):
    return ((compiled(x) - model(x)).norm() / model(x).norm()).item()


def convs(*layers):
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))[:-1].eval()


def program_bytes(compiled, x, path):
    torch_tpu.export(compiled, x).save(path)
    return path.read_bytes()


def mlp():
    return convs(nn.Linear(24, 32), nn.Linear(32, 8))


def residual():
    block = convs(nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1))
    return Model(lambda m, x: m.block(y := m.stem(x).relu()) + y, stem=nn.Conv2d(4, 8, 3), block=block)


def with_break(m, x):
    x = m.first(x)
    torch._dynamo.graph_break()
    return m.second(x)


MODELS = {
    "linear": (mlp, (24,)),
    "tokens": (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), (6, 16)),
    "strided": (lambda: convs(nn.Conv2d(4, 8, 3, 2, 1), nn.Conv2d(8, 8, (1, 3), 1, 2, 2)), (4, 9, 9)),
    "grouped": (lambda: convs(nn.Conv2d(4, 8, 3, groups=2), nn.Conv2d(8, 8, 3, groups=8)), (4, 9, 9)),
    "1-d": (lambda: convs(nn.Conv1d(4, 8, 5, padding=2, padding_mode="reflect")), (4, 12)),
    "3-d": (lambda: convs(nn.Conv3d(2, 4, 3, padding=1)), (2, 4, 4, 4)),
    "transposed": (lambda: convs(nn.ConvTranspose2d(8, 4, 4, 2, 1)), (8, 5, 5)),
    "residual": (residual, (4, 8, 8)),
    "called twice": (lambda: Model(lambda m, x: m.fc(m.fc(x).tanh()), fc=nn.Linear(24, 24)), (24,)),
    "graph break": (lambda: Model(with_break, first=nn.Linear(24, 24), second=mlp()), (24,)),
    "host op": (lambda: Model(lambda m, x: m.b(m.a(x).cummax(-1).values), a=nn.Linear(24, 24), b=mlp()), (24,)),
}


@pytest.mark.filterwarnings("ignore:torch_tpu. running on the host")
@pytest.mark.parametrize("name", MODELS)
def test_four_bit_weights_gain_on_data_that_refine_never_saw(name):
    make, shape = MODELS[name]
    model, (x, unseen) = make(), smooth(384, *shape).split(256)
    compiled = calibrated(model, x, method="auto", precision="w4a8")
    before = error(compiled, model, unseen)
    refine(compiled, x.split(128))
    assert error(compiled, model, unseen) < 0.8 * before


@pytest.mark.parametrize("scheme", ["asymmetric", "symmetric", "power_of_two"])
@pytest.mark.parametrize("precision", ["int16", "w4a8"])
def test_every_scheme_gains_and_stays_bit_exact(scheme, precision):
    model, (x, unseen) = residual(), smooth(64, 4, 8, 8).split(32)
    compiled = calibrated(model, x, precision=precision, scheme=scheme)
    before = error(compiled, model, unseen)
    refine(compiled, [x])
    assert error(compiled, model, unseen) < 0.9 * before
    program = torch_tpu.export(compiled, unseen)
    assert_device_equals_reference(program, unseen)
    if scheme == "power_of_two":
        assert all(
            np.log2(op.multiplier).round(9).tolist() == np.log2(op.multiplier).round().tolist()
            for op in program.ops
            if op.kind == "conv"
        )


@pytest.mark.parametrize("count", [1, 4, 32])
@pytest.mark.parametrize("precision", ["int8", "w4a8"])
def test_a_handful_of_samples_does_no_harm(count, precision):
    model, (x, unseen) = mlp(), torch.randn(1024, 24).split(512)
    compiled = calibrated(model, x, precision=precision)
    before = error(compiled, model, unseen)
    refine(compiled, [x[:count]])
    assert error(compiled, model, unseen) < 1.1 * before


def test_biases_cancel_the_mean_error_that_a_layer_inherits():
    model, x = mlp(), torch.randn(4096, 24)
    compiled = calibrated(model, x / 3, precision="int8")  # so every range clips
    with torch.no_grad():
        before = (compiled(x) - model(x)).mean(0).norm()
        refine(compiled, [x])
        assert (compiled(x) - model(x)).mean(0).norm() < 0.1 * before


@pytest.mark.parametrize("precision", ["int8", "w4a8"])
def test_the_saved_table_gives_the_same_program_bytes(precision, tmp_path):
    model, x = small_cnn(), smooth(16, 3, 8, 8)
    state, compiled = copy.deepcopy(model.state_dict()), tpu(model, precision=precision)
    with torch_tpu.calibrate(compiled) as table:
        compiled(x)
    plain = program_bytes(compiled, x, tmp_path / "plain.tpu")
    assert refine(compiled, [x]) == table
    table.save(tmp_path / "table.json")
    again = tpu(copy.deepcopy(model), precision=precision, calibration=tmp_path / "table.json")
    assert program_bytes(again, x, tmp_path / "a.tpu") == program_bytes(compiled, x, tmp_path / "b.tpu") != plain
    assert CalibrationTable.load(tmp_path / "table.json") == table == refine(compiled, [x])
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())


def test_four_bit_weights_take_half_the_bytes_in_the_program_and_in_dma():
    model, x = convs(nn.Linear(512, 256), nn.Linear(256, 256)), torch.randn(2, 512)
    four, eight = (torch_tpu.export(calibrated(model, x, precision=name), x).stats for name in ("w4a8", "int8"))
    assert eight.weight_bytes - four.weight_bytes == (512 + 256) * 256 // 2 <= eight.ddr_bytes - four.ddr_bytes


def test_every_form_of_batch_gives_the_same_table():
    model, x = mlp(), smooth(32, 24)
    compiled, parts = calibrated(model, x), x.split(16)
    expected = refine(compiled, parts)
    loader = DataLoader(TensorDataset(x, torch.arange(32)), batch_size=16)
    for batches in (loader, iter(parts), [{"input": part} for part in parts]):
        assert refine(compiled, batches) == expected


def test_batches_of_several_shapes_pool_their_data():
    model, x = mlp(), smooth(384, 24)
    compiled = calibrated(model, x, precision="w4a8")
    refine(compiled, [x[:256]])
    whole = error(compiled, model, x[256:])
    refine(compiled, x[:256].split([2, 200, 54]))
    assert error(compiled, model, x[256:]) == pytest.approx(whole, rel=0.1)


def test_tensors_past_the_memory_bound_wait_in_files_that_are_then_removed(monkeypatch, tmp_path):
    x = smooth(16, 4, 8, 8)
    compiled, saved, save = calibrated(residual(), x), [], np.save
    expected = refine(compiled, x.split(4))
    monkeypatch.setattr(stepping, "MEMORY_BYTES", 8192)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(np, "save", lambda path, array: (saved.append(path), save(path, array)))
    assert refine(compiled, x.split(4)) == expected
    assert saved and all(tmp_path in path.parents for path in saved) and not list(tmp_path.glob("torch_tpu_refine*"))


def test_float_layers_are_left_alone_and_another_precision_is_rounded_to_nearest():
    model, x = mlp(), smooth(64, 24)
    compiled = calibrated(model, x, precision="w4a8", overrides={"0": "bf16"})
    table = refine(compiled, [x])
    assert "1 layers refined" in repr(table)
    with pytest.warns(UserWarning, match="Run refine again"):
        other = tpu(model, calibration=table)(x)
    assert torch.equal(other, calibrated(model, x)(x))


def test_new_weights_drop_the_result_with_one_warning_and_can_be_refined_again():
    model, x = mlp(), smooth(256, 24)
    compiled = calibrated(model, x, precision="w4a8")
    refine(compiled, [x])
    with torch.no_grad():
        model[2].weight.neg_()
    with pytest.warns(UserWarning, match="result of refine is dropped") as caught:
        nearest = error(compiled, model, x)
    assert len(caught) == 1 and nearest < 0.2
    with warnings.catch_warnings(action="error", category=UserWarning):
        refine(compiled, [x])
        assert error(compiled, model, x) < 0.8 * nearest


def test_silent_inputs_and_rows_of_zeros_stay_finite_and_exact():
    model, x = nn.Linear(24, 8).eval(), smooth(64, 24)
    model.weight.data[3], x[:, :5] = 0, 0
    compiled = calibrated(model, x, precision="w4a8")
    for batch in (x, 0 * x):
        refine(compiled, [batch])
        torch.testing.assert_close(compiled(x)[:, 3], model.bias[3].detach().expand(64), rtol=0, atol=1e-4)
        assert error(compiled, model, x) < 0.2


def test_a_model_with_embeddings_masks_and_recurrence_is_refined():
    def forward(m, ids, mask):
        return m.head(m.gru(m.embed(ids) * mask[..., None])[0])

    model = Model(forward, embed=nn.Embedding(6, 16), gru=nn.GRU(16, 16, batch_first=True), head=nn.Linear(16, 8))
    batch = torch.randint(6, (64, 5)), torch.rand(64, 5) > 0.2
    compiled = calibrated(model, *batch, precision="w4a8")
    before = torch_tpu.compare(compiled, *batch).outputs[0].sqnr_db
    refine(compiled, [batch])
    assert torch_tpu.compare(compiled, *batch).outputs[0].sqnr_db > before + 3


def test_trained_weights_are_kept_and_the_layers_after_them_refined():
    quant = pytest.importorskip("brevitas.nn")
    trained = quant.QuantLinear(24, 24, weight_bit_width=4)
    model, x = nn.Sequential(quant.QuantIdentity(), trained, quant.QuantReLU(), nn.Linear(24, 8)), smooth(256, 24)
    model(x)
    compiled = calibrated(model.eval(), x, overrides={"3": "w4a8"})
    before = error(compiled, model, x)
    assert "1 layers refined" in repr(refine(compiled, [x]))
    assert error(compiled, model, x) < 0.8 * before


def test_the_progress_bar_shows_when_asked(capsys):
    compiled = calibrated(mlp(), x := torch.randn(8, 24))
    refine(compiled, [x])
    assert capsys.readouterr() == ("", "")
    refine(compiled, [x], progress=True)
    out, err = capsys.readouterr()
    assert not out and "Refining layers" in err and "2/2" in err


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batch"),
        ("photos/", "batches is a str"),
        (None, "batches is a NoneType"),
        ([np.zeros((2, 24))], "Batch 1 is a ndarray"),
        ([torch.zeros(0, 24)], "they are empty"),
        ([torch.zeros(2, 24), torch.full((2, 24), torch.nan)], "NaN"),
        ([torch.full((2, 24), torch.inf)], "infinity"),
    ],
)
def test_bad_batches_are_refused_and_the_last_result_stands(batches, message):
    compiled = calibrated(mlp(), x := smooth(32, 24), precision="w4a8")
    refine(compiled, [x])
    before = compiled(x)
    with pytest.raises(TpuError, match=message):
        refine(compiled, batches)
    assert torch.equal(compiled(x), before)


def test_it_needs_a_calibrated_integer_model_in_eval_mode():
    model, x = mlp(), torch.randn(8, 24)
    with pytest.raises(TpuError, match="needs a calibrated model"):
        refine(tpu(model), [x])
    with pytest.raises(TpuError, match="no integer weights"):
        refine(calibrated(model, x, precision="bf16"), [x])
    compiled = calibrated(model, x)
    with pytest.raises(TpuError, match="being calibrated"), torch_tpu.calibrate(compiled):
        refine(compiled, [x])
    model.train()
    with pytest.raises(TpuError, match="train mode"):
        refine(compiled, [x])


def test_a_shortcut_that_is_clipped_on_purpose_is_not_made_up_for():
    model = Model(lambda m, x: m.head((m.a(x) + m.b(x)).relu()), a=mlp(), b=nn.Linear(24, 8), head=nn.Linear(8, 8))
    with torch.no_grad():
        model.a[0].weight[0] *= 100
        model.a[2].weight[:, 0] = -1  # far below zero half of the time, where the ReLU hides it
    x, unseen = smooth(1024, 24).split(512)
    compiled = calibrated(model, x, precision="int8")
    assert max(layer.clipped for layer in torch_tpu.compare(compiled, x).layers) > 0.1
    before = error(compiled, model, unseen)
    refine(compiled, [x])
    assert error(compiled, model, unseen) < 1.1 * before
