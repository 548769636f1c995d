"""Regions, against lists of the bytes that they touch."""

import itertools
import math
import random

import numpy as np
import pytest

from torch_tpu.lowering.planning.regions import Buffer, dense

BUFFER = Buffer("whole", 2 * 720)


def addresses(region):
    """Of each element, in an array of the region's shape."""
    return region.offset + np.tensordot(region.strides, np.indices(region.shape), 1)


def random_part(chance, whole):
    origin = tuple(chance.choice([0, chance.randrange(size)]) for size in whole.shape)
    left = (size - low for size, low in zip(whole.shape, origin, strict=True))
    return whole.part(origin, tuple(chance.choice([most, chance.randint(1, most)]) for most in left))


@pytest.mark.parametrize("shapes", [[(6, 10, 12)], [(6, 10, 12), (5, 9, 16), (720,), (3, 2, 10, 12)]])
def test_regions_that_share_a_byte_are_never_called_apart(shapes):
    chance = random.Random(0)
    regions = [random_part(chance, dense(BUFFER, chance.choice(shapes), 2)) for _ in range(60)]
    for a, b in itertools.product(regions, repeat=2):
        shared = np.isin(addresses(a), addresses(b)).any()
        assert a.may_overlap(b) >= shared
        assert len(shapes) > 1 or a.may_overlap(b) == shared


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_stores_put_any_range_of_channels_where_an_unfolded_home_has_them(order):
    home = dense(BUFFER, tuple((5, 2, 3, 4)[axis] for axis in order), 2).unpermuted(order).unfolded((5, 24))
    wanted, chance = addresses(home).reshape(5, 24), random.Random(str(order))
    for low, high in [(0, 24), *(sorted(chance.sample(range(25), 2)) for _ in range(12))]:
        tile, found = dense(Buffer("tile", 96), (2, high - low), 2), []
        for source, target in home.stores(tile, (3, low)):
            found += zip(addresses(source).flat, addresses(target).flat, strict=True)
        assert sorted(found) == list(
            zip(range(0, 2 * math.prod(tile.shape), 2), wanted[3:, low:high].flat, strict=True)
        )
