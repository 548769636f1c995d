"""Keeps a program's states on the device between calls, in step with the user's own tensors."""

import threading
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from torch_tpu.program import Program, states_of, thread_count

Rows = tuple[int, int]  # the axis of a scatter, and which of the program's results holds its positions


class Resident:
    """A state goes to the device again only if its tensor has changed. Of a cache, only the written rows come back."""

    def __init__(self, program: Program, rows: dict[str, Rows | None]) -> None:
        self._store, self._rows, self._lock = states_of(program), rows, threading.Lock()
        self._marks: dict[str, Hashable | np.ndarray] = {}
        self._interrupted = False

    def run(self, inputs: Sequence[torch.Tensor], in_place: bool) -> list[torch.Tensor]:
        """Inputs and outputs end with the states. If `in_place`, a cache's new value is its own tensor, updated."""
        count = len(inputs) - len(self._rows)
        olds = dict(zip(self._rows, inputs[count:], strict=True))
        with self._lock:
            if self._interrupted:
                self._store.reset()
            marks, self._marks, self._interrupted = self._marks if in_place else {}, {}, True
            for name, x in olds.items():
                if not _holds(marks.get(name), x):
                    marks.pop(name, None)
                    self._store.write(name, x.numpy())
            results, saturated = self._store.run([x.numpy() for x in inputs[:count]], thread_count())
            places = {name: _index(rows[0], results[rows[1]]) for name, rows in self._rows.items() if rows and in_place}
            news, written = [], self._store.read_rows(places)
            for name, x in olds.items():
                if name in places:
                    marks[name] = _update(x, places[name], written[name], marks.get(name))
                    news.append(x)
                else:
                    marks[name] = value = self._store.read(name)
                    news.append(torch.tensor(value))
            self._marks, self._interrupted = marks, False
        for name in saturated:
            warnings.warn(
                f"torch_tpu: the state {name} has reached the end of its range, so results are wrong from here on. "
                "Calibrate on longer streams, or keep that layer in f32.",
                stacklevel=2,
            )
        return [*map(torch.from_numpy, results), *news]


def _index(axis: int, positions: np.ndarray) -> tuple[Any, ...]:
    rows = slice(first := positions.item(), first + 1 or None) if positions.size == 1 else positions.reshape(-1)
    return *[slice(None)] * axis, rows


def _update(x: torch.Tensor, index: tuple[Any, ...], values: np.ndarray, mark: object) -> Hashable | np.ndarray:
    """Writes a cache's new rows, and gives its new mark."""
    x.numpy()[index] = values
    if not x.is_inference():
        torch.autograd.graph.increment_version(x)
        return _identity(x)
    if not isinstance(mark, np.ndarray):
        return x.numpy().copy()
    mark[index] = values
    return mark


def _identity(x: torch.Tensor) -> Hashable:
    return weakref.ref(x.untyped_storage()), x.data_ptr(), x._version


def _holds(mark: object, x: torch.Tensor) -> bool:
    """A mark is a copy of the values, unless a version counter can vouch for them, as it does for a cache."""
    if isinstance(mark, np.ndarray):
        return np.array_equal(mark, x.numpy())
    return mark is not None and not x.is_inference() and mark == _identity(x)
