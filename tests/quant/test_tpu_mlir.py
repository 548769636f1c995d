import random

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import calibrated, small_cnn, tpu
from torch_tpu import CalibrationTable, TpuError
from torch_tpu.quant.calibration import tpu_mlir

THEIRS = """\
# generated time: 2025-01-01 00:00:00
# histogram number: 2048
###
# op_name    threshold    min    max
input 2.6400000 -2.1179039 2.6400001
/relu/Relu_output_0_Relu 4.0000000 0.0000000 9.5000000

#asym_op
input

#int4_th
input 1.0000000 -2.1179039 2.6400001

#weight_scale
conv1_weight 2 0.01 0.02
"""


def loaded(text, tmp_path):
    (tmp_path / "table").write_text(text)
    return CalibrationTable.load(tmp_path / "table")


def ranges(table):
    return {key: tuple(entry.range) for key, entry in table._contents.entries.items()}


def table_of(model, x, **options):
    compiled = tpu(model, **options)
    with torch_tpu.calibrate(compiled, method="minmax") as table:
        compiled(x)
    return table


def test_ranges_are_cut_to_the_threshold_and_other_sections_are_skipped(tmp_path):
    assert ranges(loaded(THEIRS, tmp_path)) == {
        "input": (-2.1179039, 2.64, 2.64),
        "/relu/Relu_output_0_Relu": (0, 4, 4),
    }


def test_our_table_survives_the_text_form_and_compiles(tmp_path):
    model, x = small_cnn(), torch.randn(4, 3, 8, 8)
    table = table_of(model, x)
    table.save_tpu_mlir(tmp_path / "table")
    assert all(len(line.split()) == 4 for line in (tmp_path / "table").read_text().splitlines() if line[0] != "#")
    again = CalibrationTable.load(tmp_path / "table")
    assert ranges(again) == {key: pytest.approx(found, rel=1e-7) for key, found in ranges(table).items()}
    assert torch_tpu.testing.assert_parity(tpu(model, calibration=again), x).outputs[0].cosine > 0.999
    assert torch.equal(tpu(model, calibration=table.with_ranges(again))(x), calibrated(model, x)(x))


@pytest.mark.parametrize("name", ["a b", "#x", "{x", "50%20", "é\n层", "a,b;c"])
def test_any_module_name_survives(name, tmp_path):
    model = nn.Sequential()
    model.add_module(name, nn.Linear(2, 2))
    table = table_of(model.eval(), torch.randn(4, 2))
    table.save_tpu_mlir(tmp_path / "table")
    assert set(ranges(CalibrationTable.load(tmp_path / "table"))) == set(ranges(table))


def test_ranges_are_placed_by_module_path_and_strays_are_named(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)).eval(), torch.randn(8, 4)
    table = table_of(model, x)
    with pytest.warns(UserWarning, match="no tensor for 'stray'"):
        mixed = table.with_ranges(loaded("1 5.1 0 9\nstray 1 0 1\n", tmp_path))
    program = torch_tpu.export(tpu(model, calibration=mixed, precision="int8", equalise=False), x)
    assert program.ops[0].output.type.scale == pytest.approx(5.1 / 255)
    with pytest.raises(TpuError, match="No name in the other table"):
        table.with_ranges(loaded(THEIRS, tmp_path))


def test_an_onnx_tensors_name_is_placed_at_its_node():
    keys = ["/relu/Relu:relu", "/conv/Conv:convolution<input", "twice:add", "twice:add#1"]
    names = ["/relu/Relu_output_0_Relu", "/conv/Conv_output_0_Conv", "twice"]
    assert tpu_mlir.matching_keys(names, keys) == {"/relu/Relu_output_0_Relu": "/relu/Relu:relu"}


def test_a_table_with_foreign_names_is_not_taken_for_ours(tmp_path):
    with pytest.raises(TpuError, match="another model"):
        tpu(small_cnn(), calibration=loaded(THEIRS, tmp_path))(torch.randn(1, 3, 8, 8))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b 1 0", "not a name and three numbers"),
        ("b 1 0 1 2", "not a name and three numbers"),
        ("b 1,5 0 1", "not a name and three numbers"),
        ("b 1 2 1", "upside down"),
        ("b nan 0 1", "not finite"),
        ("b 1 0 inf", "not finite"),
        ("a 1 0 1", "'a' stands twice"),
    ],
)
def test_a_bad_line_is_refused_by_its_number(line, message, tmp_path):
    with pytest.raises(TpuError, match=f"line 3: .*{message}"):
        loaded(f"# head\na 1 0 1\n{line}\n", tmp_path)


def test_fuzzed_text_is_refused_or_gives_sound_ranges():
    chance, read = random.Random(0), 0
    for _ in range(2000):
        at, piece = chance.randrange(len(THEIRS)), chance.choice(["", *" \n#-e9%\0é", "%ff", "%ed%a0%80", "e99"])
        try:
            contents = tpu_mlir.parse(THEIRS[:at] + piece + THEIRS[at + chance.randrange(4) :], "fuzzed")
        except TpuError:
            continue
        read += 1
        assert all(low <= 0 <= high <= threshold < 1e39 for (low, high, threshold), _ in contents.entries.values())
        assert tpu_mlir.parse(tpu_mlir.render(contents), "again").entries.keys() == contents.entries.keys()
    assert 0 < read < 2000
