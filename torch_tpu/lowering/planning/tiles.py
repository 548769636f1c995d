"""Tile geometry: from a grid over a group's last output, back to the box that each tensor holds at each step.

The search and the emitter share it. It works on many tilings at once, as arrays, and the emitter gives it just one.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torch_tpu.ir.reach import Reach
from torch_tpu.ir.tensors import Shape, Tensor
from torch_tpu.lowering.planning.tasks import Work


class Tiling(NamedTuple):
    """Tiles of shape `tile`, visited with the axes in `order`, outermost first.

    With `keep`, rows that the last step along the innermost axis left behind are not fetched or computed again.
    """

    tile: Shape
    order: tuple[int, ...]
    keep: bool = False


class Cuts:
    """The ways in which some tilings cut one axis. An array over its entries lists the tiles of each way in turn."""

    def __init__(self, axis: int, size: int, tiles: np.ndarray, keeps: np.ndarray) -> None:
        ways: dict[int, int] = {}
        picks = [ways.setdefault(way, len(ways)) for way in (2 * tiles + keeps).tolist()]
        tiles, keeps = np.divmod(list(ways), 2)
        counts = -(-size // tiles)
        self.axis, self.picks = axis, np.array(picks)
        self.counts = counts[self.picks].astype(float)
        self.firsts = np.cumsum(counts) - counts
        self.lasts = self.firsts + counts - 1
        number, tile = np.arange(counts.sum()) - self.firsts.repeat(counts), tiles.repeat(counts)
        self.keeps = keeps.repeat(counts) * number > 0
        self.any_keeps = bool(keeps.any())
        self.lows, self.highs = number * tile, np.minimum(number * tile + tile, size)

    def total(self, values: np.ndarray) -> np.ndarray:
        """For each tiling, the sum over its tiles."""
        return np.add.reduceat(values, self.firsts)[self.picks].astype(float)


class Track:
    """The span [low, high) of one tensor axis at each tile of a grid axis. The part below `fresh` is kept from before.

    Derived tracks are remembered, so that equal geometry is one object, and what is costed once is costed for all.
    """

    def __init__(self, cuts: Cuts, low: np.ndarray, high: np.ndarray, fresh: np.ndarray | None = None) -> None:
        self.cuts, self.low, self.high, self.fresh = cuts, low, high, low if fresh is None else fresh
        self.has_halo = fresh is not None
        self._derived: dict[Hashable, Track] = {}

    @cached_property
    def widest(self) -> np.ndarray:
        return np.maximum.reduceat(self.high - self.low, self.cuts.firsts)[self.cuts.picks].astype(float)

    @cached_property
    def made(self) -> np.ndarray:
        """How many positions are fetched or computed over one sweep."""
        return self.cuts.total(self.high - self.fresh)

    @cached_property
    def halo_moves(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions moved to the front of a buffer over one sweep, and the copies that takes."""
        shift = self.low - _previous(self.low)
        moved = (self.fresh - self.low) * (shift > 0)
        return self.cuts.total(moved), self.cuts.total(-(-moved // np.maximum(shift, 1)))

    @cached_property
    def fresh_part(self) -> "Track":
        return Track(self.cuts, self.fresh, self.high) if self.has_halo else self

    @cached_property
    def with_halo(self) -> "Track":
        """Each step still makes one position, so that no tile is empty."""
        if not self.cuts.any_keeps:
            return self
        follows = self.cuts.keeps & (self.low >= _previous(self.low))
        fresh = np.where(follows, np.clip(_previous(self.high), self.low, self.high - 1), self.low)
        return Track(self.cuts, self.low, self.high, fresh) if (fresh > self.low).any() else self

    def made_in_blocks(self, block: int) -> np.ndarray:
        return self.cuts.total(-(-(self.high - self.fresh) // block) * block)

    def through(self, reach: Reach, size: int) -> "Track":
        """What `Reach.span` gives for each tile."""

        def affine() -> tuple[np.ndarray, np.ndarray]:
            low = np.minimum(np.maximum(self.low // reach.group * reach.stride + reach.start, 0), size - 1)
            high = (self.high - 1) // reach.group * reach.stride + reach.start + reach.extent
            return low, np.maximum(np.minimum(high, size), low + 1)

        def tabled() -> tuple[np.ndarray, np.ndarray]:
            assert reach.table is not None
            edges = np.stack([self.low, self.high], 1).ravel()
            least, most = (np.append(ends, 0) for ends in (reach.table.min(1), reach.table.max(1)))
            return np.minimum.reduceat(least, edges)[::2], np.maximum.reduceat(most, edges)[::2] + 1

        if reach.table is not None:
            return self._derive(reach, tabled)
        return self._derive((reach.stride, reach.start, reach.extent, reach.group, size), affine)

    def union(self, other: "Track") -> "Track":
        return self._derive(other, lambda: (np.minimum(self.low, other.low), np.maximum(self.high, other.high)))

    def aligned(self, block: int) -> "Track":
        return self._derive(("aligned", block), lambda: (self.low // block * block, self.high))

    def covering(self, size: int) -> "Track":
        """Widened until a sweep misses no position."""

        def widen() -> tuple[np.ndarray, np.ndarray]:
            low, high = np.minimum(self.low, _previous(self.high)), self.high.copy()
            low[self.cuts.firsts], high[self.cuts.lasts] = 0, size
            return low, high

        return self._derive(("covering", size), widen)

    def _derive(self, key: Hashable, spans: Callable[[], tuple[np.ndarray, np.ndarray]]) -> "Track":
        if key not in self._derived:
            low, high = spans()
            same = (low == self.low).all() and (high == self.high).all()
            self._derived[key] = self if same else Track(self.cuts, low, high)
        return self._derived[key]


Tracks = tuple[Track | None, ...]  # one for each axis of a tensor; None where every step needs the whole axis


class Grid:
    """Some tilings of one shape. Its arrays have an entry for each."""

    def __init__(self, shape: Shape, tilings: Sequence[Tiling]) -> None:
        self.tilings = tilings
        self._shape, self._tiles = shape, np.array([tiling.tile for tiling in tilings]).T
        self.counts = np.ceil(np.array(shape)[:, None] / self._tiles)
        self.steps = self.counts.prod(0)
        self.is_cut: list[bool] = (self.counts.max(1) > 1).tolist()
        self._tracks: dict[int, Track] = {}
        once = np.ones(len(tilings))
        self._visits: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {(): (once, once)}

    @cached_property
    def _depth(self) -> np.ndarray:
        """Each axis's place in the loop order."""
        return np.argsort(np.array([tiling.order for tiling in self.tilings]), 1).T

    @cached_property
    def _keeps(self) -> np.ndarray:
        return np.array([tiling.keep for tiling in self.tilings]) & (self._depth == len(self._shape) - 1)

    def track(self, axis: int) -> Track:
        if axis not in self._tracks:
            cuts = Cuts(axis, self._shape[axis], self._tiles[axis], self._keeps[axis])
            self._tracks[axis] = Track(cuts, cuts.lows, cuts.highs)
        return self._tracks[axis]

    def visits(self, tracks: Tracks) -> tuple[np.ndarray, np.ndarray]:
        """How often a tensor's box changes, and how many sweeps over the tensor that makes."""
        axes = tuple(track.cuts.axis for track in tracks if track)
        if axes not in self._visits:
            counts = self.counts[list(axes)]
            innermost = np.where(counts > 1, self._depth[list(axes)], -1).max(0, initial=-1)
            visits = np.where(self._depth <= innermost, self.counts, 1).prod(0)
            self._visits[axes] = visits, visits / counts.prod(0)
        return self._visits[axes]


class Footprint:
    """A group's tensors and their tracks. The group grows backwards from its last op, an op at a time.

    A guest is computed straight into the storage of its host, the output of the elementwise op that then overwrites it.
    """

    def __init__(self, grid: Grid, works: Sequence[Work]) -> None:
        crops = any(work.crops for work in works)  # otherwise, an axis that is not cut is whole in every tensor
        tracks = tuple(grid.track(axis) if cut or crops else None for axis, cut in enumerate(grid.is_cut))
        self.wanted: dict[Tensor, Tracks] = {works[-1].output: tracks}
        self.made: dict[Tensor, Tracks] = {}
        self.readers: dict[Tensor, list[Work]] = {}
        self.hosts: dict[Tensor, Tensor] = {}

    def add(self, work: Work, escapes: bool) -> None:
        """`escapes` says that all of the op's output is needed outside the group."""
        y, axes = work.output, list(self.wanted.pop(work.output))
        for axis, track in enumerate(axes):
            if track and escapes:
                track = track.covering(y.shape[axis])
            if track and axis == work.layout.axis:
                track = track.aligned(work.layout.block)
            axes[axis] = track.with_halo if track and axis not in work.op.whole_axes else None
        self.made[y] = tuple(axes)
        if not escapes and len(self.readers[y]) == 1:
            reader = self.readers[y][0]
            free = reader.may_overwrite(y) and reader.output not in self.hosts.values()
            if free and self.made[y] == _fresh(self.made[reader.output]):
                self.hosts[y] = reader.output
        fresh = _fresh(self.made[y])
        for x, reaches in dict(work.operands).items():
            window = tuple(
                track.through(reach, size) if reach.axis is not None and (track := fresh[reach.axis]) else None
                for reach, size in zip(reaches, x.shape, strict=True)
            )
            self.wanted[x] = tuple(map(_union, self.wanted[x], window)) if x in self.wanted else window
            self.readers.setdefault(x, []).append(work)

    def inputs(self) -> dict[Tensor, Tracks]:
        return {x: tuple(track and track.with_halo for track in tracks) for x, tracks in self.wanted.items()}


def _previous(values: np.ndarray) -> np.ndarray:
    return np.concatenate((values[-1:], values[:-1]))


def _fresh(tracks: Tracks) -> Tracks:
    return tuple(track and track.fresh_part for track in tracks)


def _union(a: Track | None, b: Track | None) -> Track | None:
    return a.union(b) if a and b and a.cuts is b.cuts else None
