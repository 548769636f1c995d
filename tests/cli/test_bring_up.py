"""Golden folders, memory images and `tensors`."""

import itertools
from pathlib import Path

import numpy as np
import pytest

REPLAY = "run gold --raw-input gold/sample1/input.bin --memory-image ddr.bin"


@pytest.fixture
def gold(cli):
    assert cli.json("golden net.tpu -s x.npy --count 2 -o gold")["samples"] == 2
    return cli.json("inspect gold --stage neuron-map")["entries"]


def test_every_tensor_has_an_aligned_range_of_its_own(gold):
    spans = sorted((entry["address"], entry["address"] + entry["bytes"]) for entry in gold)
    assert all(start % 16 == 0 for start, _ in spans) and all(a[1] <= b[0] for a, b in itertools.pairwise(spans))


@pytest.mark.parametrize("layer", ["stem", "body", "head"])
def test_one_corrupted_weight_byte_is_traced_to_its_layer(cli, gold, layer):
    cli(REPLAY)
    cli("tensors compare gold ddr.bin --sample 1")
    (entry,) = (entry for entry in gold if (entry["layer"], entry["role"]) == (layer, "filter+bias"))
    weights = np.fromfile("gold/weight.bin", np.uint8)
    weights[address := entry["address"] + entry["bytes"] // 2] ^= 0x80
    weights.tofile("gold/weight.bin")
    cli(REPLAY)
    facts = cli.json("tensors compare gold ddr.bin --sample 1", 1)
    assert facts["first_wrong"] == layer and [wrong["address"] for wrong in facts["constants"]] == [address]


def test_a_memory_image_is_read_by_address(cli, gold, on_device):
    cli("run gold -s x.npy --memory-image ddr.bin")
    cli("dump net.tpu -s x.npy --stage reference -o expected.npz")
    assert not cli.json("tensors compare expected.npz ddr.bin --program gold")["only_expected"]
    cli("tensors extract ddr.bin 'h*' --program gold -o part.npz")
    assert list(np.load("part.npz")) == ["head"] and np.array_equal(np.load("part.npz")["head"], on_device[:1])
    cli("tensors to-bin ddr.bin body --program gold -o body.bin")
    assert Path("body.bin").read_bytes() == next(Path("gold/sample0").glob("*_body.bin")).read_bytes()
    assert "--program" in cli.error("tensors list ddr.bin")
    assert "needs 192 bytes" in cli.error("run gold --raw-input body.bin --memory-image ddr.bin")


def test_list_and_show(cli):
    np.savez("d.npz", grid=np.arange(12, dtype=">i2").reshape(3, 4), odd=np.float32([1, np.nan, np.inf]))
    grid, odd = cli.json("tensors list d.npz")["tensors"]
    assert (grid["shape"], grid["max"], grid["mean"], odd["nans"], odd["max"]) == ([3, 4], 11, 5.5, 1, "inf")
    assert cli.json("tensors show d.npz grid --slice 1:,-1")["values"] == [7, 11]
    cli("tensors to-bin d.npz grid -o grid.bin")
    assert np.fromfile("grid.bin", "<i2").tolist() == list(range(12))
    assert "does not index" in cli.error("tensors show d.npz grid --slice 9")
    assert "'grid'" in cli.error("tensors show d.npz gird")
