import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import tpu
from torch_tpu import CalibrationTable, TpuError
from torch_tpu.quant.calibration import table as table_module
from torch_tpu.quant.calibration import table_file

VERSION_1 = Path(__file__).with_name("table_version_1.json")


def formula(*shape, phase=0.0):
    """Sixty-fourths that depend on no random generator, so the saved table fits them in every release."""
    count = torch.arange(np.prod(shape))
    return ((count * count * 7 + count * 3 + int(phase)) % 129 - 64).reshape(shape) / 64


def small_model():
    model = nn.Sequential(nn.Linear(5, 3), nn.ReLU(), nn.Linear(3, 2))
    model.load_state_dict({name: formula(*x.shape, phase=40 + 9 * x.numel()) for name, x in model.state_dict().items()})
    return model.eval()


def table_of(model, *batches, method="auto", refined=False, **options):
    compiled = tpu(model, **options)
    with torch_tpu.calibrate(compiled, method=method) as table:
        for x in batches:
            compiled(x)
    return torch_tpu.refine(compiled, batches) if refined else table


X = formula(40, 5)
OPTIONS = {"precision": "w4a8", "overrides": {"2": "int8"}, "equalise": False}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.json"


def edited(path, change):
    document = json.loads(VERSION_1.read_text())
    change(document)
    path.write_text(json.dumps(document, indent=1))
    return path


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_saved_version_1_table_still_gives_its_refined_weights(path):
    table, model = CalibrationTable.load(VERSION_1), small_model()
    assert repr(table) == "<CalibrationTable of 3 tensors, method 'auto', 2 layers refined>"
    program = torch_tpu.export(tpu(model, calibration=table, **OPTIONS), X)
    kept = table._contents.refinements
    assert [op.weight.data.tolist() for op in program.ops] == [kept[key].integers.tolist() for key in sorted(kept)]
    assert torch.cosine_similarity(program(X).flatten(), model(X).flatten(), 0) > 0.99
    table.save(path)
    assert CalibrationTable.load(path) == table


@pytest.mark.parametrize("precision", ["int8", "w4a8"])
def test_a_table_reloads_to_the_same_outputs(precision, path):
    table = table_of(small_model(), X, refined=True, precision=precision)
    table.save(path)
    before, after = (tpu(small_model(), calibration=each, precision=precision)(X) for each in (table, str(path)))
    assert torch.equal(before, after)


def test_a_range_edited_by_hand_is_used(path):
    edited(path, lambda document: document["ranges"]["0:linear<input"].update(low=-0.5, high=2.05))
    (port,) = torch_tpu.export(tpu(small_model(), calibration=path, **OPTIONS), X).inputs
    assert (port.scale, port.zero_point) == (pytest.approx(0.01), 50)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_on_windows_is_the_same(encoding, path):
    path.write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert CalibrationTable.load(path) == CalibrationTable.load(VERSION_1)


def test_merged_tables_equal_one_calibration_of_all_the_data(path):
    first, second = (table_of(small_model(), x) for x in (X[:8], 3 * X[8:]))
    first.save(path)
    whole = table_of(small_model(), X[:8], 3 * X[8:])
    assert first.merge(second) == second.merge(first) == whole
    assert str(CalibrationTable.load(path).merge(second)).split() == str(first.merge(second)).split()


def test_another_method_needs_no_second_calibration():
    x = torch.randn(20000, 5) ** 3
    plain = table_of(small_model(), x, method="minmax")
    assert plain.with_method("percentile") == table_of(small_model(), x, method="percentile") != plain
    with pytest.raises(TpuError, match="Did you mean 'mse'"):
        plain.with_method("msee")


def test_origins_need_no_new_version_and_are_checked(path):
    table = CalibrationTable.load(edited(path, lambda document: document.update(origins={"x": "0:linear<input"})))
    table.merge(table).save(path)
    saved = json.loads(path.read_text())
    assert (saved["version"], saved["origins"]) == (1, {"x": "0:linear<input"})
    with pytest.raises(TpuError, match="'x' is damaged"):
        CalibrationTable.load(edited(path, lambda document: document.update(origins={"x": [1]})))


def test_another_models_table_is_refused():
    other, table = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 2)).eval(), CalibrationTable.load(VERSION_1)
    with pytest.raises(TpuError, match=r"another model.*Calibrate this model"):
        tpu(other, calibration=table)(X)
    with pytest.raises(TpuError, match="different models"):
        table.merge(table_of(other, X))
    with pytest.raises(TpuError, match="no calibration table"):
        table.merge(VERSION_1)


def first_of(document, section):
    return next(iter(document[section].values()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=3), "format 3, newer .* Upgrade"),
        (lambda d: d.update(version="1"), "not a known version"),
        (lambda d: d.update(format="other"), "is not a calibration table"),
        (lambda d: d.update(method="best"), "not a known method"),
        (lambda d: d.update(ranges={}), "1 to 100,000 tensors"),
        (lambda d: d.pop("statistics"), "'statistics' is missing"),
        (lambda d: first_of(d, "ranges").update(low=9), r"line 8: '0:linear<input' .* upside down"),
        (lambda d: first_of(d, "ranges").update(high=float("nan")), "nan is not a finite number"),
        (lambda d: first_of(d, "ranges").update(high="1,5"), "'1,5' is not a finite number"),
        (lambda d: d["statistics"].update(stray={}), "'stray' .* has no range"),
        (lambda d: first_of(d, "statistics")["histogram"].update(counts=[1] * 10**5), "too long"),
        (lambda d: first_of(d, "statistics")["histogram"].update(counts=[-1]), "not a whole number"),
        (lambda d: first_of(d, "statistics")["channels"]["mean"].pop(), "damaged"),
        (lambda d: first_of(d, "refined").update(crc32=0), "checksum is wrong"),
        (lambda d: first_of(d, "refined").update(shape=[2**31, 2**31]), "do not fill their shape"),
    ],
)
def test_a_damaged_or_newer_table_is_refused_with_its_cause(change, message, path):
    with pytest.raises(TpuError, match=message):
        CalibrationTable.load(edited(path, change))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no tensor"),
        (VERSION_1.read_bytes()[:900] if VERSION_1.exists() else b"", r"line \d+: not a whole calibration table"),
        (b'{"a": ' * 10**5, "not a calibration table"),
        (b'{"format": 1, "format": 2}', "stands twice"),
        (b"\x80\x04pickle", "not UTF-8"),
        (b"[1, 2]", "not a calibration table"),
    ],
    ids=["empty", "cut short", "nested", "repeated key", "binary", "a list"],
)
def test_a_file_that_is_no_table_is_refused(content, message, path):
    path.write_bytes(content)
    with pytest.raises(TpuError, match=message):
        CalibrationTable.load(path)


def test_paths_and_sizes_are_checked(path, monkeypatch):
    table = CalibrationTable.load(VERSION_1)
    for act in (CalibrationTable.load, table.save, table.save_tpu_mlir):
        with pytest.raises(TpuError, match="is no path"):
            act(3)
        with pytest.raises(TpuError, match=r"Cannot (read|write)"):
            act(path / "missing")
    monkeypatch.setattr(table_module, "MAX_TABLE_BYTES", 1000)
    for act in (lambda: CalibrationTable.load(VERSION_1), lambda: table.save(path)):
        with pytest.raises(TpuError, match=r"limit .*1,000"):
            act()


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TpuError, match="No space left"):
        CalibrationTable.load(VERSION_1).save(path)
    assert path.read_text() == "earlier" and list(path.parent.iterdir()) == [path]


ODD_VALUES = [None, True, "", "x", [], {}, [[]], [0], -1, 0, 1, 4, 120, -120, 0.5, 1e-45, 1e-300, 3e38, -3e38, 10**400]


def mutate(document, chance):
    """Replaces or removes one value, at any depth."""
    parent, key = document, chance.choice([*document, *["ranges", "statistics", "refined"] * 4])
    while isinstance(child := parent[key], dict | list) and child and chance.random() < 0.93:
        parent, key = child, chance.choice(list(child) if isinstance(child, dict) else range(len(child)))
    if chance.random() < 0.15:
        del parent[key]
    else:
        parent[key] = chance.choice(ODD_VALUES)


@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
def test_a_fuzzed_table_is_refused_or_works(path):
    chance, compiled, outcomes = random.Random(0), tpu(small_model(), precision="w4a8", engine="reference"), []
    session = torch_tpu.backend.session.session_of(compiled)
    for _ in range(int(os.environ.get("FUZZ", 500))):
        try:
            table = CalibrationTable.load(edited(path, lambda document: mutate(document, chance)))
            for each in (table, table.merge(table), table.with_method(chance.choice(["mse", "percentile", "kl"]))):
                session.configure(calibration=table_file.parse(each._text(), "again"))
                assert compiled(X).isfinite().all()
            outcomes.append(True)
        except TpuError:
            outcomes.append(False)
    assert 0.1 < np.mean(outcomes) < 0.9


def test_damaged_text_is_refused_or_read():
    chance, text, refused = random.Random(0), re.sub(r"(0, ){20,}", "", VERSION_1.read_text()), 0
    assert len(table_file.parse(text, "whole").entries) == 3
    for _ in range(1000):
        at = chance.randrange(len(text))
        try:
            table_file.parse(
                text[:at] + chance.choice(["", *'{}[]",:-e.9\\\0é']) + text[at + chance.randrange(3) :], "f"
            )
        except TpuError:
            refused += 1
    assert refused > 500
