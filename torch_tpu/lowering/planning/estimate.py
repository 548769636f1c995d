"""Scores a group under every tiling of a grid at once, and picks the best that fits.

The score is modelled cycles, plus small charges for traffic and for what slows the simulator, which settle near-ties.
"""

import enum
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from torch_tpu.ir.commands import DDR
from torch_tpu.ir.cost import Rate
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import Shape
from torch_tpu.lowering.planning.candidates import WIDE_BLOCK
from torch_tpu.lowering.planning.regions import Room
from torch_tpu.lowering.planning.tiles import Grid, Tiling, Tracks

TRAFFIC_WEIGHT = {"cycles": 0.25, "memory": 0.25, "traffic": 1e4}  # of the cycles that DDR's bytes take
ARENA_WEIGHT = 1.0  # the same, for each byte of the arena's peak
COMMAND_MACS = 100_000  # the charge for a command, as the products that the chip would do in that time
RUN_MACS = 2_000  # the same for each separate run of bytes in a copy
COMPUTE_WEIGHT = 0.1  # of compute cycles, with channels rounded up to WIDE_BLOCK
SHELTER = 0.6  # of the time for which a single buffer is idle, which its own transfer can use: others want it too
PREFETCHED = 0.75  # of a group's first weights, which load under the group before if memory is spare

# A term's rows. Each DMA engine has a busy row.
_BYTES, _SERIAL, _OPENING, _CHARGES, _COMMANDS, _TRAFFIC, _BUSY = range(7)


class Doubling(enum.IntEnum):
    """Which transferred tensors get two buffers: all that change, those that change at every step, or none."""

    ALL = 0
    INNER = 1
    NONE = 2


class Price(NamedTuple):
    """The search minimises `score`. The rest is what it expects the device to count."""

    score: float = 0
    commands: float = 0
    cycles: float = 0
    ddr_bytes: float = 0


class Choice(NamedTuple):
    price: Price
    tiling: Tiling
    doubling: Doubling


class Term:
    """One tensor's or op's share of a group's figures, as an array of [row, doubling, tiling]."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        self.least_bytes = float(rows[_BYTES, Doubling.NONE].min())


class Prices:
    """A target and an objective, as charges."""

    def __init__(self, target: Target, objective: str) -> None:
        self.target, self.room = target, Room.of(target)
        self.traffic = TRAFFIC_WEIGHT[objective] / target.memories[DDR].bytes_per_cycle
        self.arena = ARENA_WEIGHT / target.memories[DDR].bytes_per_cycle
        self.command = COMMAND_MACS / target.macs_per_cycle

    def hops(self, a: int, b: int) -> list[tuple[int, int]]:
        """The engines that a copy between two memories takes, and how often its bytes pass each."""
        return [(a, 2)] if a == b else [(engine, 1) for engine in range(min(a, b), max(a, b))]

    def copy(self, nbytes: int, a: int, b: int) -> Price:
        target, hops = self.target, self.hops(a, b)
        commands = len(hops) * (-(-nbytes // max(self.room.capacity, 1)) if len(hops) > 1 else 1)
        moving = sum(passes * nbytes / target.memories[engine].bytes_per_cycle for engine, passes in hops)
        cycles = commands * target.command_cycles + moving
        ddr_bytes = sum(passes * nbytes for engine, passes in hops if engine == DDR)
        return Price(cycles + commands * self.command + ddr_bytes * self.traffic, commands, cycles, ddr_bytes)


class Estimator:
    """Terms are remembered by their geometry, so a repeated layer is costed once."""

    def __init__(self, grid: Grid, prices: Prices) -> None:
        self.grid, self._prices, self._target = grid, prices, prices.target
        self._terms: dict[Hashable, Term] = {}
        self._choices: dict[tuple[tuple[Term, ...], int], Choice | None] = {}

    def compute(self, shape: Shape, tracks: Tracks, rate: Rate) -> Term:
        return self._term(self._compute, shape, tracks, rate)

    def scratch(self, shape: Shape, tracks: Tracks, itemsize: int) -> Term:
        """A tensor that never leaves the group."""
        return self._term(self._scratch, shape, tracks, itemsize)

    def transfer(self, shape: Shape, tracks: Tracks, itemsize: int, memory: int, constant: bool, cached: bool) -> Term:
        """A tensor that is loaded from its home in `memory`, or stored there. A `cached` one leaves DDR once."""
        return self._term(self._transfer, shape, tracks, itemsize, memory, constant, cached)

    def sheltered(self, transfer: Term, tracks: Tracks, computes: tuple[Term, ...]) -> Term:
        """The transfer, if at each step those ops run while its buffer is idle, which hides it as a second would."""
        if not computes:
            return transfer
        key = transfer, computes
        if key not in self._terms:
            rows, share = transfer.rows.copy(), self.grid.visits(tracks)[0] / self.grid.steps
            shelter = sum(term.rows[_SERIAL] for term in computes) * share * SHELTER
            rows[_SERIAL] = np.maximum(rows[_SERIAL] - shelter, rows[_SERIAL, Doubling.ALL])
            self._terms[key] = Term(rows)
        return self._terms[key]

    def best(self, terms: tuple[Term, ...], budget: int) -> Choice | None:
        if (terms, budget) not in self._choices:
            self._choices[terms, budget] = self._best(terms, budget)
        return self._choices[terms, budget]

    def _best(self, terms: tuple[Term, ...], budget: int) -> Choice | None:
        if sum([term.least_bytes for term in terms]) > budget:
            return None
        total = terms[0].rows.copy()
        for term in terms[1:]:
            total += term.rows
        spare = budget - total[_BYTES]
        hidden = np.minimum(total[_OPENING] * PREFETCHED, spare / self._target.memories[DDR].bytes_per_cycle)
        cycles = np.maximum(total[_SERIAL] - hidden, total[_BUSY:].max(0))
        score = cycles + total[_CHARGES]
        score[spare < 0] = np.inf
        at = divmod(int(score.argmin()), len(self.grid.tilings))
        if spare[at] < 0:
            return None
        price = Price(*(row.item(at) for row in (score, total[_COMMANDS], cycles, total[_TRAFFIC])))
        return Choice(price, self.grid.tilings[at[1]], Doubling(at[0]))

    def _term(self, fill: Callable[..., None], *key: Hashable) -> Term:
        term = self._terms.get(key)
        if term is None:
            rows = np.zeros((_BUSY + len(self._target.memories), len(Doubling), len(self.grid.tilings)))
            fill(rows, *key)
            rows[_CHARGES] += rows[_COMMANDS] * self._prices.command + rows[_TRAFFIC] * self._prices.traffic
            term = self._terms[key] = Term(rows)
        return term

    def _compute(self, rows: np.ndarray, shape: Shape, tracks: Tracks, rate: Rate) -> None:
        visits, sweeps = self.grid.visits(tracks)
        per_channel = sweeps * _made(shape[:-1], tracks[:-1]) * (rate.work / rate.per_cycle)
        on_chip, on_host = (
            tracks[-1].made_in_blocks(block) if tracks[-1] else -(-shape[-1] // block) * block
            for block in (rate.block, WIDE_BLOCK)
        )
        rows[_SERIAL] = per_channel * on_chip + visits * self._target.command_cycles
        rows[_CHARGES] = per_channel * on_host * COMPUTE_WEIGHT
        rows[_COMMANDS] = visits

    def _scratch(self, rows: np.ndarray, shape: Shape, tracks: Tracks, itemsize: int) -> None:
        alignment, nbytes = self._prices.room.alignment, itemsize
        for size, track in zip(shape, tracks, strict=True):
            nbytes = nbytes * (track.widest if track else size)  # type: ignore[assignment]
        rows[_BYTES] = np.ceil(nbytes / alignment) * alignment
        visits, sweeps = self.grid.visits(tracks)
        for track in tracks:
            if track and track.has_halo:
                moved, copies = track.halo_moves
                copies = copies * visits / track.cuts.counts
                moved = 2 * itemsize * sweeps * _made(shape, tracks) * moved / track.made
                rows[_SERIAL] += copies * self._target.command_cycles + moved / self._target.local.bytes_per_cycle
                rows[_COMMANDS] += copies

    def _transfer(
        self, rows: np.ndarray, shape: Shape, tracks: Tracks, itemsize: int, memory: int, constant: bool, cached: bool
    ) -> None:
        self._scratch(rows, shape, tracks, itemsize)
        prices, (visits, sweeps) = self._prices, self.grid.visits(tracks)
        nbytes, cycles = sweeps * _made(shape, tracks) * itemsize, np.zeros_like(visits)
        for engine, passes in prices.hops(memory, prices.room.local):
            moved = nbytes / sweeps if cached and engine == DDR else nbytes * passes
            busy = moved / self._target.memories[engine].bytes_per_cycle + visits * self._target.command_cycles
            cycles += busy
            rows[_BUSY + engine] += busy
            rows[_COMMANDS] += visits
            if engine == DDR:
                rows[_TRAFFIC] = moved
        if tracks[-1]:
            runs = nbytes / (tracks[-1].widest * itemsize) * (tracks[-1].cuts.counts > 1)
            rows[_CHARGES] += runs * (RUN_MACS / self._target.macs_per_cycle)
        first = cycles / visits
        for doubling, doubled in enumerate((visits > 1, (visits > 1) & (visits == self.grid.steps), False)):
            rows[_BYTES, doubling] *= 1 + doubled
            rows[_SERIAL, doubling] += np.where(doubled, first, cycles)
        if constant:
            rows[_OPENING] = first


def _made(shape: Shape, tracks: Tracks) -> np.ndarray | int:
    """The elements fetched or computed in one sweep."""
    total: np.ndarray | int = 1
    for size, track in zip(shape, tracks, strict=True):
        total = total * (track.made if track else size)
    return total
