"""A program's states between runs, which stay in the arena of memories that belong to them."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device
from torch_tpu.device_sim.reference.graphs import initial_stored
from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.graph import Graph, Port
from torch_tpu.ir.ops import Movement
from torch_tpu.ir.tensors import DType, Tensor


class _Seen(NamedTuple):
    """A state's stored values and their scales, along the user's axes."""

    stored: np.ndarray
    scales: np.ndarray
    zero_point: int

    @staticmethod
    def of(port: Port, stored: np.ndarray) -> "_Seen":
        kind, axes = port.tensor.type, np.argsort(port.order)
        scales = np.broadcast_to(np.asarray(kind.scale, np.float32), stored.shape)
        return _Seen(stored.transpose(axes), scales.transpose(axes), kind.zero_point)

    def at(self, index: tuple[Any, ...]) -> np.ndarray:
        stored = self.stored[index]
        centred = stored.astype(np.int64) - self.zero_point if self.zero_point else stored
        return centred.astype(np.float32) * self.scales[index]


class StateStore:
    """One stream of runs. Threads may share it, and take turns."""

    def __init__(self, device: Device) -> None:
        self._device, graph = device, device.executable.graph
        self._ports = {state.name: old for state, old, _ in graph.state_ports}
        self._accumulators = _accumulators(graph)
        self._watched = self._accumulators  # those that have not yet saturated
        self._lock = threading.RLock()
        self._interrupted = True
        self.reset()

    def run(self, arrays: Sequence[np.ndarray], threads: int = 1) -> tuple[list[np.ndarray], list[str]]:
        """Takes the graph's arguments. Gives what it returns, and the states that saturate for the first time."""
        with self._held():
            try:
                returned = self._device.step(self._workspace, arrays, threads)
            except BaseException as error:
                self._interrupted = not isinstance(error, TpuError)
                raise
            saturated = [name for name in self._watched if self._is_saturated(name)]
            self._watched = [name for name in self._watched if name not in saturated]
        return returned, saturated

    def reset(self) -> None:
        e = self._device.executable
        with self._lock:
            if self._interrupted:  # a helper thread may still be using the old memories
                self._workspace = self._device.workspace()
                places = zip(self._ports.items(), e.input_addresses[len(e.graph.arguments) :], strict=True)
                arena = self._workspace.arena
                self._stored = {name: _view(arena, at - e.constant_bytes, port.tensor) for (name, port), at in places}
                self._seen = {name: _Seen.of(port, self._stored[name]) for name, port in self._ports.items()}
            for state, port, _ in e.graph.state_ports:
                self._stored[state.name][...] = initial_stored(state, port)
            self._interrupted, self._watched = False, self._accumulators

    def read(self, name: str) -> np.ndarray:
        """The state as the user sees it. Floats are f32."""
        with self._held(name):
            return reference.download(self._ports[name], self._stored[name])

    def read_rows(self, wanted: Mapping[str, tuple[Any, ...]]) -> dict[str, np.ndarray]:
        """Of some float states, the part at an index into the user's axes. It is quick for many small parts."""
        with self._held(*wanted):
            return {name: self._seen[name].at(index) for name, index in wanted.items()}

    def write(self, name: str, value: np.ndarray) -> None:
        with self._held(name):
            self._stored[name][...] = reference.upload(self._ports[name], value)

    def snapshot(self) -> dict[str, np.ndarray]:
        """A copy of each state's stored values."""
        with self._held():
            return {name: stored.copy() for name, stored in self._stored.items()}

    def restore(self, snapshot: Mapping[str, np.ndarray]) -> None:
        with self._held(*snapshot):
            for name, stored in snapshot.items():
                self._stored[name][...] = stored

    @contextmanager
    def _held(self, *names: str) -> Iterator[None]:
        for name in names:
            if name not in self._ports:
                raise TpuError(f"The program has no state {name!r}. {suggestion(name, self._ports)}")
        with self._lock:
            if self._interrupted:
                raise TpuError("A call was interrupted, so the program's states may be half written. Call reset().")
            yield

    def _is_saturated(self, name: str) -> bool:
        """An end of the range that stands for 0 is a ReLU's, and no sign of trouble."""
        stored, kind = self._stored[name], self._ports[name].tensor.type
        return bool(kind.zero_point < kind.qmax == stored.max() or kind.zero_point > kind.qmin == stored.min())


def _view(arena: np.ndarray, offset: int, tensor: Tensor) -> np.ndarray:
    return arena[offset : offset + tensor.nbytes].view(tensor.dtype.numpy).reshape(tensor.shape)


def _accumulators(graph: Graph) -> list[str]:
    """The integer states that are computed from themselves, and so can outgrow their range. A cache only moves."""
    reaching = {old.tensor: 1 << bit for bit, (_, old, _) in enumerate(graph.state_ports)}
    computed: dict[Tensor, int] = {}  # the states that reach each tensor through arithmetic, as bits
    for op in graph.ops:
        reached = through = 0
        for x in op.inputs:
            reached, through = reached | reaching.get(x, 0), through | computed.get(x, 0)
        reaching.update(dict.fromkeys(op.outputs, reached))
        computed.update(dict.fromkeys(op.outputs, through if isinstance(op, Movement) else reached))
    return [
        state.name
        for bit, (state, _, new) in enumerate(graph.state_ports)
        if computed.get(new.tensor, 0) >> bit & 1 and not new.tensor.dtype.is_float and new.tensor.dtype != DType.BOOL
    ]
