"""The simulated device: runs an executable's commands against real bytes, with tuned kernels."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim import hazards, workers
from torch_tpu.device_sim.codegen import isa as paths
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.decode import Decoder, Section
from torch_tpu.device_sim.kernels import loop
from torch_tpu.device_sim.kernels.launch import LOCAL, address_of
from torch_tpu.device_sim.memories import AddressMap, allocate
from torch_tpu.device_sim.poison import POISON, with_poison
from torch_tpu.device_sim.ports import Transfer
from torch_tpu.device_sim.residuals import with_residuals
from torch_tpu.device_sim.table import Table
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.garbage import uncollected
from torch_tpu.ir.ops import Gather, Scatter

_Loop = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_CYCLES_BETWEEN_SIGNALS = 300_000_000  # Python sees Ctrl-C only when the calling thread comes back to it
_MOST_IDLE_WORKSPACES = 4


class Trace(NamedTuple):
    """A run's results, DDR as it was left, and the host's seconds for each command, summed over threads and rounds."""

    outputs: list[np.ndarray]
    ddr: np.ndarray
    seconds: np.ndarray
    port_seconds: float


class _Route(NamedTuple):
    """A table, and the ports that it moves to and from the caller."""

    table: Table
    uploads: list[Transfer]
    downloads: list[Transfer]


class Workspace:
    """The writable memories, innermost first, and the scratch of one call at a time."""

    def __init__(self, addresses: AddressMap, regions: int) -> None:
        *inner, ddr = map(allocate, addresses.region_bytes)
        self.bases = (ctypes.c_int64 * regions)(0, *map(address_of, (*inner, ddr)))
        if addresses.arena_start:
            ddr[: addresses.arena_start] = addresses.image()
        self.arena = ddr[addresses.arena_start :]
        self.memories = [*inner, self.arena]
        self._scratch, self._scratch_address = allocate(0), 0

    def scratch(self, nbytes: int) -> int:
        if len(self._scratch) < nbytes:
            self._scratch = allocate(nbytes)
            self._scratch_address = address_of(self._scratch)
        return self._scratch_address


class Device:
    """Safe to call from several threads at once.

    `isa` forces a CPU path: see `codegen.isa.choose`. `constants` replaces `packing.constant_image(executable)`.
    """

    @uncollected()
    def __init__(self, executable: Executable, *, isa: str | None = None, constants: np.ndarray | None = None) -> None:
        self.executable, chosen, graph = executable, paths.choose(isa), executable.graph
        self.isa = chosen.name
        self._addresses = AddressMap(executable, None if constants is None else _own_image(executable, constants))
        self._decoder = Decoder(executable, chosen, self._addresses)
        ports = [(port, address, True) for port, address in zip(graph.inputs, executable.input_addresses, strict=True)]
        ports += [(port, at, False) for port, at in zip(graph.outputs, executable.output_addresses, strict=True)]
        first = LOCAL + len(executable.memory_bytes)
        transfers = [Transfer(*port, first + 2 * index, chosen, self._addresses) for index, port in enumerate(ports)]
        self._uploads, self._downloads = transfers[: len(graph.inputs)], transfers[len(graph.inputs) :]
        self._regions = first + 2 * len(ports)
        self._unjoined = list(self._decoder.sections())
        self._sections = list(with_residuals(executable, chosen, self._unjoined))
        self._loop = _Loop(kernel(loop.command_loop, chosen))
        self._idle: list[Workspace] = []

    def run(self, arrays: Sequence[np.ndarray], *, threads: int = 1, checked: bool = False) -> list[np.ndarray]:
        """Takes an array for each input port, float32 for a float port, and gives a new one for each output port.

        States are ports like any other. `checked` first proves the commands free of hazards, and then runs with all
        dead memory poisoned.
        """
        route = self._checked_route if checked else self._route
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self.workspace()
        for memory in workspace.memories if checked else ():
            memory.fill(POISON)
        outputs = self._execute(route, workspace, arrays, threads)  # after an interrupt, a helper may still be using it
        if len(self._idle) < _MOST_IDLE_WORKSPACES:
            self._idle.append(workspace)
        return outputs

    def workspace(self) -> Workspace:
        return Workspace(self._addresses, self._regions)

    def step(self, workspace: Workspace, arrays: Sequence[np.ndarray], threads: int = 1) -> list[np.ndarray]:
        """As `run`, but the states are no ports: they are in the workspace's arena, and stay there."""
        return self._execute(self._stateful_route, workspace, arrays, threads)

    def trace(self, arrays: Sequence[np.ndarray], *, threads: int = 1) -> Trace:
        """Runs from zeroed memories, and times each command by itself."""
        table, workspace = self._timed_route.table, self.workspace()
        for memory in workspace.memories:
            memory.fill(0)  # so that no command is timed while the host first maps a page
        nanoseconds = np.zeros(len(table.tasks), np.int64)
        outputs = self._execute(self._timed_route, workspace, arrays, threads, nanoseconds)
        seconds = np.zeros(len(self.executable.commands) + 1)  # the last is for the ports
        np.add.at(seconds, np.array([task.command for task in table.tasks], np.intp), nanoseconds * 1e-9)
        ddr = np.concatenate([self._addresses.image(), workspace.arena])
        return Trace(outputs, ddr, seconds[:-1], float(seconds[-1]))

    @functools.cached_property
    def _route(self) -> _Route:
        return _with_ports(self._sections, self._uploads, self._downloads)

    @functools.cached_property
    def _timed_route(self) -> _Route:
        return _with_ports(self._unjoined, self._uploads, self._downloads)

    @functools.cached_property
    def _checked_route(self) -> _Route:
        hazards.check(self.executable)
        poisoning = list(with_poison(self.executable, self._decoder, self._sections))
        return _with_ports(poisoning, self._uploads, self._downloads)

    @functools.cached_property
    def _stateful_route(self) -> _Route:
        graph = self.executable.graph
        return _with_ports(
            self._sections, self._uploads[: len(graph.arguments)], self._downloads[: len(graph.returned)]
        )

    def _execute(
        self,
        route: _Route,
        workspace: Workspace,
        arrays: Sequence[np.ndarray],
        threads: int,
        nanoseconds: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        table, uploads, downloads = route
        if len(arrays) != len(uploads):
            raise TpuError(f"The program has {len(uploads)} inputs, and got {len(arrays)}. Pass one for each.")
        bases, records = workspace.bases, [port.record(x) for port, x in zip(uploads, arrays, strict=True)]
        for port, x, (record, _) in zip(uploads, arrays, records, strict=True):
            bases[port.region], bases[port.region + 1] = address_of(x), record
        outputs = [np.empty(each.port.shape, each.dtype) for each in downloads]
        for port, y in zip(downloads, outputs, strict=True):
            bases[port.region] = address_of(y)
        threads = workers.usable(min(threads, table.most_threads))
        frame = (ctypes.c_int64 * len(loop.Frame._fields))(
            *(table.address, table.stretches_end, table.entries, ctypes.addressof(bases)),
            *(workspace.scratch(threads * table.scratch_bytes), table.scratch_bytes, threads),
            0 if nanoseconds is None else address_of(nanoseconds),
        )
        state = (ctypes.c_int64 * table.state_words(threads))()
        in_use = [self, workspace, tuple(arrays), records, tuple(outputs), nanoseconds]
        try:
            if threads == 1:
                _lead(self._loop, frame, state)
            else:
                helpers = (
                    functools.partial(_help, self._loop, frame, state, n, table, in_use) for n in range(1, threads)
                )
                workers.run(functools.partial(_lead, self._loop, frame, state), list(helpers))
        except BaseException:
            state[loop.DONE] = loop.CANCELLED
            raise
        in_use.clear()  # a helper that is late touches only the table, the frame and the state
        if state[loop.FAULT]:
            raise self._fault(route, state[loop.FAULT] + loop.CANCELLED)
        return outputs

    def _fault(self, route: _Route, entry: int) -> TpuError:
        if entry < len(route.uploads):
            port = route.uploads[entry].port
            return port.nan_error() if port.is_float else port.range_error()
        op = self.executable.ops[self.executable.commands[route.table.tasks[entry].command].op]
        assert isinstance(op, Gather | Scatter)
        return op.index_error()


def _with_ports(sections: Sequence[Section], uploads: list[Transfer], downloads: list[Transfer]) -> _Route:
    first, last = (Section(1, [each.task for each in side]) for side in (uploads, downloads))
    return _Route(Table([first, *sections, last]), uploads, downloads)


def _lead(run: Callable[..., int], frame: ctypes.Array, state: ctypes.Array) -> None:
    while run(frame, state, 0, _CYCLES_BETWEEN_SIGNALS) == loop.UNFINISHED:
        pass


def _help(run: Callable[..., int], frame: ctypes.Array, state: ctypes.Array, thread: int, *alive: object) -> None:
    run(frame, state, thread, loop.CANCELLED)


def _own_image(executable: Executable, constants: np.ndarray) -> np.ndarray:
    if constants.dtype != np.uint8 or constants.shape != (executable.constant_bytes,):
        raise TpuError(f"This constant image does not fit the program. Pass {executable.constant_bytes:,} bytes.")
    image = allocate(executable.constant_bytes)
    image[:] = constants
    return image
