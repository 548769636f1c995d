import random

import onnx
import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import calibrated, small_cnn, tpu
from tests.importers.onnx_models import SmallNet, export, node, run_runtime, save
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


def test_a_table_with_no_origins_places_an_onnx_tensor_by_its_nodes_name():
    keys = ["/relu/Relu:relu", "/conv/Conv:convolution<input", "twice:add", "twice:add#1"]
    names = ["/relu/Relu_output_0_Relu", "/conv/Conv_output_0_Conv", "twice"]
    assert tpu_mlir.matching_keys(names, keys, {}) == {"/relu/Relu_output_0_Relu": "/relu/Relu:relu"}


def tpu_mlirs_table(path, *inputs):
    """Every float tensor's range by ONNX Runtime, named as TPU-MLIR names it."""
    file = onnx.load(path)
    made = {one.output[0]: f"{one.output[0]}_{one.op_type}" for one in file.graph.node}
    file.graph.ClearField("output")
    file.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
    names = [*(port.name for port in file.graph.input), *made.values()]
    values = zip(names, [*inputs, *run_runtime(file.SerializeToString(), *inputs)], strict=True)
    return "".join(f"{name} {x.abs().max()} {x.min()} {x.max()}\n" for name, x in values if x.is_floating_point())


def large_bias():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    model[2].bias.data += 20
    return model


ONNX_MODELS = {
    "large bias": (large_bias, (2, 5, 8)),
    "cnn": (SmallNet, (2, 3, 12, 12)),
    "transformer": (lambda: nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, activation="gelu")), (2, 5, 8)),
    "norms": (lambda: nn.Sequential(nn.Conv1d(3, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv1d(4, 4, 1)), (2, 3, 9)),
}


@pytest.mark.parametrize("name", ONNX_MODELS)
@pytest.mark.filterwarnings("ignore:torch_tpu. this table has no tensor")
def test_each_range_of_an_onnx_file_goes_to_the_tensor_that_it_describes(name, tmp_path):
    build, shape = ONNX_MODELS[name]
    path = export(build(), (x := torch.randn(shape),), tmp_path / "model.onnx", opset=14, dynamic=())
    table_of(torch_tpu.from_onnx(path), x).with_method("mse").save(tmp_path / "ours")
    ours, theirs = CalibrationTable.load(tmp_path / "ours"), loaded(tpu_mlirs_table(path, x), tmp_path)
    placed = tpu_mlir.matching_keys(ranges(theirs), ranges(ours), ours._contents.origins)
    mixed, last = ours.with_ranges(theirs)._contents.entries, onnx.load(path).graph.node[-1]
    assert {"x0", f"{last.output[0]}_{last.op_type}"} <= placed.keys()
    assert len(mixed) - len(placed) == (name == "norms")  # one tensor lies inside a fused layer
    for key in placed.values():
        (low, high, _), seen = mixed[key]
        assert (low, high) == pytest.approx((min(seen.minimum, 0), max(seen.maximum, 0)), abs=1e-4), key


@pytest.mark.filterwarnings("ignore:torch_tpu. this table has no tensor")
def test_inputs_are_placed_by_name_whatever_they_are_called(tmp_path):
    nodes = [node("Transpose", "in_A", "t"), node("Mul", "t in", "product"), node("Add", "product k")]
    path = save(tmp_path, nodes, {"in": [4, 4], "in_A": [4, 4]}, constants={"k": [9.0, 1, 2, 3]})
    compiled, inputs = tpu(torch_tpu.from_onnx(path)), (torch.rand(4, 4), torch.rand(4, 4))
    with torch_tpu.calibrate(compiled) as table:
        compiled(*inputs)
    mixed = table.with_ranges(loaded("in 2.55 0 2.55\nin_A 5.1 0 5.1\n", tmp_path))
    program = torch_tpu.export(tpu(compiled._orig_mod, calibration=mixed, precision="int8"), *inputs)
    assert [port.scale for port in program.inputs] == pytest.approx([0.01, 0.02])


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
