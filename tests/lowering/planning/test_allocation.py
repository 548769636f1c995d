"""The allocator, on problems that are cut from a full rectangle, so that the best packing is known."""

import itertools
import random

import pytest

from torch_tpu.lowering.planning.allocation import Block, allocate, height, largest_first, peak

TIMES, CAPACITY = 200, 4096


def jigsaw(seed, count=60):
    chance, pieces = random.Random(seed), [Block(0, TIMES - 1, CAPACITY)]
    while len(pieces) < count:
        pieces.sort(key=lambda piece: (piece.last - piece.first + 1) * piece.size * chance.random())
        first, last, size = pieces.pop()
        if chance.random() < 0.5 and last > first:
            cut = chance.randrange(first, last)
            pieces += [Block(first, cut, size), Block(cut + 1, last, size)]
        else:
            cut = chance.randint(size // 4, size * 3 // 4)
            pieces += [Block(first, last, cut), Block(first, last, size - cut)]
    return pieces


def assert_apart(blocks, offsets):
    assert min(offsets, default=0) >= 0
    for (a, at), (b, bt) in itertools.combinations(zip(blocks, offsets, strict=True), 2):
        assert a.last < b.first or b.last < a.first or at + a.size <= bt or bt + b.size <= at


@pytest.mark.parametrize("seed", range(6))
def test_the_search_comes_close_to_the_best_where_greedy_does_not(seed):
    blocks = jigsaw(seed)
    offsets = allocate(blocks)
    assert_apart(blocks, offsets)
    assert peak(blocks) == CAPACITY <= height(blocks, offsets) <= 1.05 * CAPACITY
    assert height(blocks, largest_first(blocks)) > 1.1 * CAPACITY


@pytest.mark.parametrize("seed", range(20))
def test_random_lifetimes_pack_safely_and_repeatably(seed):
    chance = random.Random(seed)
    firsts = [chance.randrange(-1, 30) for _ in range(seed * 2)]
    blocks = [Block(first, first + chance.choice([0, 1, 3, 40]), 16 * chance.randint(1, 20)) for first in firsts]
    offsets = allocate(blocks, steps=2000)
    assert_apart(blocks, offsets)
    assert offsets == allocate(blocks, steps=2000) and all(offset % 16 == 0 for offset in offsets)
    assert peak(blocks) <= height(blocks, offsets) <= height(blocks, largest_first(blocks))


def test_a_goal_that_greedy_meets_ends_the_search():
    blocks = jigsaw(0)
    assert allocate(blocks, goal=2 * CAPACITY) == largest_first(blocks)
