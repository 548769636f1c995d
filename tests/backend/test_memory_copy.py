"""A copy notices a change to any byte that it covers, and to no other."""

import numpy as np
import pytest

from torch_tpu.backend.memory_copy import MemoryCopy


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.int64])
def test_every_byte_of_dense_and_spread_pieces(dtype):
    values = np.random.default_rng(0).integers(0, 100, 40).astype(dtype)
    covered = [*range(3, 12), *range(14, 36, 7), 39]
    copy, raw = MemoryCopy([values[3:12], values[14:36:7], values[39:]]), values.view(np.uint8)
    for byte in range(len(raw)):
        raw[byte] ^= 0x80
        assert copy.holds() == (byte // values.itemsize not in covered)
        raw[byte] ^= 0x80
    assert copy.holds() and MemoryCopy([]).holds()
