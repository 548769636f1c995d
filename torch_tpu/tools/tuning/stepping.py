"""Runs an op graph one op at a time over many batches, with a bound on the memory that their tensors take."""

import itertools
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import Pin
from torch_tpu.ir.graph import Graph, Port
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import DType, Tensor
from torch_tpu.lowering.planning import plan

MEMORY_BYTES = 2**30  # of tensors held between ops; the rest wait in files


class Held:
    """An array, in memory or in a file."""

    def __init__(self, place: np.ndarray | Path) -> None:
        self.place = place

    def read(self) -> np.ndarray:
        return np.load(self.place) if isinstance(self.place, Path) else self.place


class Stash:
    """Holds arrays for as long as their `Held` lives."""

    def __init__(self, folder: Path) -> None:
        self.room, self._paths = MEMORY_BYTES, (folder / f"{number}.npy" for number in itertools.count())

    def hold(self, array: np.ndarray) -> Held:
        if array.nbytes <= self.room:
            self.room -= array.nbytes
            weakref.finalize(held := Held(array), self._release, array.nbytes)
            return held
        path = next(self._paths)
        try:
            np.save(path, array)
        except OSError as error:
            raise TpuError(f"Cannot write to {path.parent}: {error}. Pass fewer batches, or set TMPDIR.") from error
        weakref.finalize(held := Held(path), path.unlink, missing_ok=True)
        return held

    def _release(self, nbytes: int) -> None:
        self.room += nbytes


class Walk:
    """A graph, part of the way through all of its batches. `values` go by tensor name; floats are held as f32."""

    def __init__(self, inputs: Sequence[Port], steps: Sequence[ops.Op], stash: Stash) -> None:
        self.ports, self.pending, self.stash = inputs, deque(steps), stash
        self.values: dict[str, list[Held]] = {port.tensor.name: [] for port in inputs}
        self.tensors = {
            x.name: x for x in (*(port.tensor for port in inputs), *(y for op in steps for y in op.outputs))
        }
        self.batches = 0
        self._readers = Counter(x.name for op in steps for x in op.inputs)

    def add(self, arrays: Sequence[np.ndarray]) -> None:
        """One more batch, as the user's arrays. All come before the first step."""
        self.batches += 1
        for port, x in zip(self.ports, arrays, strict=True):
            stored = reference.upload(port, x)
            self.values[port.tensor.name].append(self.stash.hold(np.ascontiguousarray(stored, _held_as(port.tensor))))

    def advance_to(self, name: str) -> None:
        """Runs every op before the one that computes this tensor."""
        while self.pending[0].output.name != name:
            self.step()

    def step(self, stand_in: ops.Op | None = None) -> None:
        """Runs the next op on the device, or in its place another with the same tensors."""
        op = self.pending.popleft()
        op = stand_in or op
        self._readers.subtract(x.name for x in op.inputs)
        inputs = [x for x in dict.fromkeys(op.inputs) if x.data is None]
        # A last reader lets go of each batch as it passes.
        queues = [deque(self.values[x.name] if self._readers[x.name] else self.values.pop(x.name)) for x in inputs]
        run = _runner(op, inputs)
        results = {y.name: list[Held]() for y in op.outputs if self._readers[y.name]}
        for _ in range(self.batches):
            arrays = run([queue.popleft().read() for queue in queues])
            for y, array in zip(op.outputs, arrays, strict=True):
                if y.name in results:
                    results[y.name].append(self.stash.hold(array))
        self.values.update(results)


def _runner(op: ops.Op, inputs: Sequence[Tensor]) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    if isinstance(op, Pin):
        return lambda arrays: [_pinned(op, arrays[0])]
    alone = Graph(tuple(map(_port, inputs)), (op,), tuple(map(_port, op.outputs)))
    device = Device(plan(alone, Target.preset("large")))  # results are the same on every target
    return partial(device.run, threads=torch.get_num_threads())


def _pinned(op: Pin, x: np.ndarray) -> np.ndarray:
    """A trained quantiser in float, which the device has no op for."""
    kind, scale = op.type, np.asarray(op.type.scale, np.float32)
    return np.rint(x / scale + op.nudge).clip(kind.qmin - kind.zero_point, kind.qmax - kind.zero_point) * scale


def _held_as(x: Tensor) -> str:
    return "float32" if x.dtype.is_float else "bool" if x.dtype is DType.BOOL else x.dtype.numpy.name


def _port(x: Tensor) -> Port:
    return Port(x.name, x, x.shape, tuple(range(len(x.shape))), _held_as(x))
