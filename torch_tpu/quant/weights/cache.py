"""Lets the programs of one model, at any shapes, share their constants and the work that is done on them."""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import xxhash

from torch_tpu.ir.tensors import Tensor

T = TypeVar("T")
_MOST_RECIPES = 4  # for each topic of one weight


def digest_of(values: np.ndarray | int) -> Hashable:
    data = np.ascontiguousarray(values)
    return data.shape, data.dtype, xxhash.xxh3_128_digest(data.view(np.uint8).data)


class WeightCache:
    """Weights are known by name and by a digest of their values, so no float copy of them is held."""

    def __init__(self) -> None:
        self._digests: dict[str, tuple[weakref.ref[np.ndarray], Hashable]] = {}
        self._made: dict[Hashable, tuple[Hashable, dict[Hashable, Any]]] = {}
        self._steady: dict[int, dict[Hashable, Hashable]] = {}

    def trusting(self, addresses: Iterable[int]) -> "WeightCache":
        """The same cache, for as long as the weights that start at these addresses are known not to change."""
        cache = copy.copy(self)
        cache._steady = {address: {} for address in addresses}
        return cache

    def get(self, weight: Tensor, recipe: Hashable, make: Callable[[Tensor], T]) -> T:
        return self.about([weight], "stored", recipe, lambda: make(weight))

    def about(self, weights: Sequence[Tensor], topic: str, recipe: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, which must depend only on these weights and on the `recipe`."""
        slot, digests = (topic, *(x.name for x in weights)), tuple(map(self._digest, weights))
        known, made = self._made.get(slot, (None, {}))
        if known != digests:
            _, made = self._made[slot] = digests, {}
        if recipe not in made:
            while len(made) >= _MOST_RECIPES:
                del made[next(iter(made))]
            made[recipe] = make()
        return made[recipe]

    def _digest(self, weight: Tensor) -> Hashable:
        data, known = weight.data, self._digests.get(weight.name)
        assert data is not None
        if known is None or known[0]() is not data:
            views, view = self._steady.get(data.ctypes.data, {}), (data.shape, data.strides, data.dtype)
            if view not in views:
                views[view] = digest_of(data)
            known = self._digests[weight.name] = weakref.ref(data), views[view]
        return known[1]
