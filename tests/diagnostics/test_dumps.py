"""Dumps of the reference's and the device's tensors."""

import zipfile

import numpy as np
import pytest

from tests import graphs
from tests.planned import HOSTILE_NAMES, planned_cnn, random_executable
from torch_tpu.diagnostics import dumps
from torch_tpu.exporters.samples import noise
from torch_tpu.ir.errors import TpuError


@pytest.mark.parametrize("seed", range(6))
def test_the_device_and_the_reference_dump_the_same(seed):
    executable = random_executable(seed)
    arrays = graphs.random_inputs(executable.graph, seed)
    expected, got = dumps.reference_tensors(executable, arrays), dumps.device_tensors(executable, arrays)
    assert list(got) == list(expected) == list(dumps.graph_tensors(executable.graph))
    assert all(got[name].tobytes() == x.tobytes() for name, x in expected.items())


def test_real_values_are_the_users():
    executable = planned_cnn()
    (x,) = noise(executable.graph)
    real = dumps.real_values(executable, dumps.device_tensors(executable, [x]))
    np.testing.assert_array_equal(real[executable.graph.inputs[0].tensor.name], x.transpose(0, 2, 3, 1))


def test_names_survive_an_npz_and_stay_inside_it(tmp_path):
    tensors = {name: np.arange(i + 1) for i, name in enumerate((*HOSTILE_NAMES, "file", "layer1.0.conv", "/abs"))}
    dumps.write_npz(tmp_path / "t.npz", tensors)
    read = dumps.read_npz(tmp_path / "t.npz")
    assert {name: x.tolist() for name, x in read.items()} == {name: x.tolist() for name, x in tensors.items()}
    assert not any(set(name) & set("/\\\n") for name in zipfile.ZipFile(tmp_path / "t.npz").namelist())
    assert len(np.load(tmp_path / "t.npz")["layer1.0.conv"]) == 10


def test_differences():
    expected = {"i": np.int64([2**60, 1, 2]), "f": np.float32([100, np.nan, np.inf, 1]), "alone": np.zeros(1)}
    got = {"f": np.float32([100.001, np.nan, np.inf, np.nan]), "i": np.int64([2**60 + 1, 1, 5])}
    assert dumps.differences(expected, got) == [("i", 3, 2, 3.0, 0), ("f", 4, 1, np.inf, 3)]
    for other in ({"other": np.zeros(1)}, {"i": np.zeros(2)}):
        with pytest.raises(TpuError):
            dumps.differences(expected, other)


def test_bad_files(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array([{}], object))
    np.savez(tmp_path / "words.npz", x=np.array(["a"]))
    (tmp_path / "text.npz").write_text("hello")
    for name in ("pickled.npz", "words.npz", "text.npz", "missing.npz"):
        with pytest.raises(TpuError, match=name):
            dumps.read_npz(tmp_path / name)
    with pytest.raises(TpuError, match="from address 0"):
        dumps.extract(planned_cnn(), np.zeros(10, np.uint8))
