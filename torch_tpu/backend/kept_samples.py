"""The few calls that calibration keeps, in memory only, to check its result on."""

import threading
import zlib
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch

from torch_tpu.backend.eager_semantics import Runner, run_captured
from torch_tpu.backend.shape_cache import Variant
from torch_tpu.frontend.tracer import widened

MOST_ROWS = 16  # for each first graph; a call has as many as its first input's first axis
_MOST_BYTES = 2**28  # for all calls together, though one of any size is kept
_MOST_GRAPHS = 64  # of one call
_MOST_JUDGED = 2**22  # values of one output
_HASHED = 4096  # values of each input


class Link(NamedTuple):
    """The output at `place` of a call's graph with this `number`."""

    number: int
    place: int


class Run(NamedTuple):
    """One graph's part in a call. An input is a `Link` if an earlier graph's output came to it unchanged."""

    variant: Variant
    inputs: list[torch.Tensor | Link]


class Sample(NamedTuple):
    """One call. `expected` holds the `judged` part of each float result that left the graphs."""

    rank: int
    runs: list[Run]
    expected: dict[Link, torch.Tensor]

    @property
    def rows(self) -> int:
        first = next(iter(self.runs[0].inputs), None)
        return len(first) if isinstance(first, torch.Tensor) and first.ndim else 1

    @property
    def nbytes(self) -> int:
        held = (*(x for run in self.runs for x in run.inputs), *self.expected.values())
        return sum(x.nbytes for x in held if isinstance(x, torch.Tensor))

    @property
    def shape(self) -> tuple[Any, ...]:
        """Equal for samples that the same programs serve in the same way."""
        links = [x if isinstance(x, Link) else None for run in self.runs for x in run.inputs]
        return *(run.variant for run in self.runs), *links, *self.expected


def judged(y: torch.Tensor) -> torch.Tensor:
    """All of an output, or evenly spaced rows of a large one."""
    for axis in range(y.ndim):
        y = y[(slice(None),) * axis + (slice(None, None, -(-y.numel() // _MOST_JUDGED) or 1),)]
    return y


class KeptSamples:
    """Calls are ranked by a hash of their inputs, so the same ones are kept in whatever order they come."""

    def __init__(self) -> None:
        self.by_start: dict[tuple[str, ...], list[Sample]] = {}
        self._lock = threading.Lock()

    def wants(self, start: tuple[str, ...], rank: int) -> bool:
        earlier = [sample for sample in self.by_start.get(start, ()) if sample.rank <= rank]
        return sum(sample.rows for sample in earlier) < MOST_ROWS and all(sample.rank < rank for sample in earlier)

    def add(self, start: tuple[str, ...], sample: Sample) -> None:
        with self._lock:
            kept = self.by_start[start] = sorted([*self.by_start.get(start, ()), sample], key=lambda each: each.rank)
            while sum(each.rows for each in kept[:-1]) >= MOST_ROWS:
                kept.pop()
            while len(everything := [*self]) > 1 and sum(each.nbytes for each in everything) > _MOST_BYTES:
                max(self.by_start.values(), key=len).pop()

    def __iter__(self) -> Any:
        return (sample for kept in self.by_start.values() for sample in kept)


class Recording:
    """Follows one call through its graphs, if it is among those to keep."""

    def __init__(self, kept: KeptSamples) -> None:
        self._kept, self._wanted = kept, True
        self._start: tuple[str, ...] = ()
        self._sample = Sample(0, [], {})
        self._made: list[tuple[torch.Tensor, Link]] = []

    def run(self, variant: Variant, runner: Runner, args: Sequence[Any]) -> list[Any]:
        captured, runs = variant.captured, self._sample.runs
        assert captured is not None
        given = [args[position] for position in captured.trace.positions]
        if self._wanted and not runs:
            self._start = tuple(node.name for node in captured.trace.graph.nodes if node.op == "call_function")
            self._sample = self._sample._replace(rank=_hash(given))
            self._wanted = self._kept.wants(self._start, self._sample.rank)
        if not self._wanted or len(runs) >= _MOST_GRAPHS:
            return run_captured(captured, runner, args)
        run = Run(variant, [self._link(x) or widened(x).clone() for x in given])

        def keeping(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            values = runner(inputs)
            for place in sorted(captured.roles.returned):
                self._sample.expected[Link(len(runs), place)] = judged(values[place]).clone()
            return values

        results = run_captured(captured, keeping, args)
        tensors = (y for position, y in enumerate(results) if position not in captured.plain)
        self._made += [(y, Link(len(runs), place)) for place, y in enumerate(tensors)]
        runs.append(run)
        return results

    def _link(self, x: torch.Tensor) -> Link | None:
        link = next((link for y, link in self._made if y is x and link in self._sample.expected), None)
        return link if link and judged(widened(x)).equal(self._sample.expected[link]) else None

    def finish(self, returned: Container[int]) -> None:
        """`returned` has the ids of the call's results. What only went on to another graph is judged through that."""
        _, runs, expected = self._sample
        read = {x for run in runs for x in run.inputs if isinstance(x, Link)}
        for link in read - {link for y, link in self._made if id(y) in returned}:
            del expected[link]
        if runs:
            self._kept.add(self._start, self._sample)


def _hash(inputs: Sequence[torch.Tensor]) -> int:
    parts = (widened(x).reshape(-1)[:: x.numel() // _HASHED | 1].clone() for x in inputs if x.numel())
    return zlib.crc32(b"".join(part.numpy().tobytes() for part in parts))
