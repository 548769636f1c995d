"""Golden folders: their contents, replay, and finding a fault from a memory image."""

import csv
import json

import numpy as np
import pytest

from tests import graphs
from tests.planned import HOSTILE_NAMES, planned_cnn, random_executable
from torch_tpu.device_sim import reference
from torch_tpu.diagnostics.dumps import memory_image, read_raw_input
from torch_tpu.exporters.golden import compare_image, read_as_edited, write_golden
from torch_tpu.exporters.samples import noise
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.ops import Conv


def golden(tmp_path, executable, **options):
    return write_golden(tmp_path / "golden", executable, [noise(executable.graph, seed) for seed in (0, 1)], **options)


def replayed(folder, sample=0):
    executable, constants = read_as_edited(folder)
    stored = read_raw_input(executable, folder / f"sample{sample}/input.bin")
    memory_image(executable, stored, constants).tofile(folder.parent / "ddr.bin")
    return folder.parent / "ddr.bin"


def neuron_rows(folder):
    with open(folder / "neuron_map.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def change(path, at, mask=0x40):
    data = bytearray(path.read_bytes())
    data[at] ^= mask
    path.write_bytes(data)


def test_the_manifest_alone_locates_every_tensor(tmp_path):
    executable = planned_cnn()
    folder, values = golden(tmp_path, executable), {}
    reference.run(executable.graph, noise(executable.graph, 1), lambda x, stored: values.update({x.name: stored}))
    manifest, image = json.loads((folder / "manifest.json").read_text()), replayed(folder, 1).read_bytes()
    assert [tensor["name"] for tensor in manifest["tensors"]] == list(values)
    for tensor in manifest["tensors"]:
        expected, address = values[tensor["name"]], tensor["address"]
        np.testing.assert_array_equal(np.load(folder / f"sample1/{tensor['file']}.npy"), expected)
        assert address % 16 == 0
        assert (
            image[address : address + tensor["bytes"]]
            == (folder / f"sample1/{tensor['file']}.bin").read_bytes()
            == expected.tobytes()
        )
    for op, layer in zip(executable.graph.ops, manifest["layers"], strict=True):
        assert (layer["name"], layer["kind"]) == (op.name, op.kind)
        if isinstance(op, Conv):
            np.testing.assert_array_equal(np.load(folder / layer["weight"]["file"]), op.weight.data)
            np.testing.assert_array_equal(np.load(folder / layer["epilogue"]["rshift"]), op.rshift)
    assert image.startswith((folder / "weight.bin").read_bytes())


@pytest.mark.parametrize("position", [0, 1, 2, 7])
def test_one_corrupted_weight_byte_is_traced_to_its_layer(tmp_path, position):
    executable = planned_cnn()
    folder, layer = golden(tmp_path, executable), executable.graph.ops[position].name
    assert compare_image(folder, replayed(folder)).passed
    (row,) = (row for row in neuron_rows(folder) if (row["layer"], row["role"]) == (layer, "filter+bias"))
    address = int(row["address"]) + 224  # among the first panel's weights
    change(folder / "weight.bin", address)
    result = compare_image(folder, replayed(folder))
    assert not result.passed and result.first_wrong.layer == layer and f"first wrong layer is {layer}" in str(result)
    assert [(check.layer, check.address, check.wrong) for check in result.constants] == [(layer, address, 1)]


def test_a_wrong_byte_in_an_image_is_found_by_address(tmp_path):
    folder = golden(tmp_path, planned_cnn())
    row, image = [row for row in neuron_rows(folder) if row["role"] == "activation"][2], replayed(folder)
    assert not compare_image(folder, image, sample=1).passed
    change(image, int(row["address"]) + 5)
    (wrong,) = (check for check in compare_image(folder, image).layers if check.wrong)
    assert (wrong.tensor, wrong.address, wrong.wrong, wrong.max_error) == (row["name"], int(row["address"]) + 5, 1, 64)


@pytest.mark.parametrize(("seed", "floats", "keep_all"), [(3, False, True), (13, False, False), (5, True, True)])
def test_random_programs_replay(tmp_path, seed, floats, keep_all):
    executable = random_executable(seed, floats)
    folder = write_golden(tmp_path / "g", executable, [graphs.random_inputs(executable.graph)], keep_all=keep_all)
    result = compare_image(folder, replayed(folder))
    assert result.passed and len(result.layers) >= (len(executable.graph.ops) if keep_all else 1)


def test_names_stay_text(tmp_path):
    folder = golden(tmp_path, planned_cnn(HOSTILE_NAMES))
    assert {path.parent.name for path in tmp_path.rglob("*.npy")} == {"sample0", "sample1", "weights"}
    assert [layer["name"] for layer in json.loads((folder / "manifest.json").read_text())["layers"]] == [*HOSTILE_NAMES]
    assert "'=1+1" in {row["name"] for row in neuron_rows(folder)}
    assert compare_image(folder, replayed(folder)).passed


@pytest.mark.parametrize("name", ["manifest.json", "program.tpu", "weight.bin", "cmdbuf.bin", "sample0/input.bin"])
def test_a_cut_or_missing_file_is_named(tmp_path, name):
    folder = golden(tmp_path, planned_cnn())
    (folder / name).write_bytes((folder / name).read_bytes()[:-8])
    with pytest.raises(TpuError, match=name):
        replayed(folder)
    (folder / name).unlink()
    with pytest.raises(TpuError, match=name):
        replayed(folder)


def test_changed_resampling_indices_never_reach_a_kernel(tmp_path):
    folder = golden(tmp_path, random_executable(0, kinds=("resample",), length=1))
    change(folder / "weight.bin", 3)
    with pytest.raises(TpuError, match="indices"):
        replayed(folder)
