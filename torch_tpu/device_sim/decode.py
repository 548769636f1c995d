"""From an executable's commands to launches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.kernels import dma
from torch_tpu.device_sim.kernels.launch import Launch, Launcher, with_lookahead
from torch_tpu.device_sim.launchers import LAUNCHERS
from torch_tpu.device_sim.memories import AddressMap
from torch_tpu.ir.commands import DDR, Compute, GatherRows, Repeat, ScatterRows, View
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.formats.command_words import views_of
from torch_tpu.ir.packing import parameter_layout

Access = tuple[int, int, int]  # a memory, and a range of its bytes


class Task(NamedTuple):
    """A launch, the bytes that it touches, and the command that it comes from, if any."""

    launch: Launch
    reads: Sequence[Access]
    writes: Sequence[Access]
    command: int = -1
    region: int = 0  # if not 0, the record changes from call to call, and this region is where it is
    absorbed: int = 0  # how many of the next commands it does too

    @property
    def last_command(self) -> int:
        return self.command + self.absorbed


def overlap(some: Sequence[Access], others: Sequence[Access]) -> bool:
    return any(a[0] == b[0] and a[1] < b[2] and b[1] < a[2] for a in some for b in others)


@dataclass(frozen=True)
class Section:
    """Tasks that run `rounds` times, or as many fewer as an I32 says, whose region and offset are `count`."""

    rounds: int
    tasks: list[Task]
    count: tuple[int, int] | None = None


class Decoder:
    def __init__(self, executable: Executable, isa: Isa, addresses: AddressMap) -> None:
        self._executable, self._isa, self._addresses = executable, isa, addresses
        self._launchers: dict[int, tuple[Launcher, Any]] = {}

    def sections(self) -> Iterator[Section]:
        commands, index = self._executable.commands, 0
        while index < len(commands):
            first, count = commands[index], None
            if isinstance(first, Repeat):
                rounds, start, index = first.rounds, index + 1, index + 1 + first.length
                count = first.count_at and self._addresses.locate(first.count_at)[:2]
            else:
                loops = (i for i in range(index, len(commands)) if isinstance(commands[i], Repeat))
                rounds, start, index = 1, index, next(loops, len(commands))
            tasks = [self._task(i, rounds) for i in range(start, index)]
            launches = with_lookahead([task.launch for task in tasks])
            yield Section(rounds, [t._replace(launch=launch) for t, launch in zip(tasks, launches, strict=True)], count)

    def fill(self, access: Access, byte: int) -> Task:
        """A task that sets a range of bytes."""
        memory, low, high = access
        target = self._addresses.locate(View(memory, low, (high - low,), (1,), 1), written=True)
        return Task(dma.fill_launch(self._isa, target, high - low, byte), [], [access])

    def _task(self, index: int, rounds: int) -> Task:
        command, addresses = self._executable.commands[index], self._addresses
        assert not isinstance(command, Repeat)
        if isinstance(command, Compute):
            views = [*command.inputs, *self._parameters(command), command.output]
            launch = self._launchers[command.op][0](command)
        else:
            views = list(views_of(command))
            sides = [addresses.locate(view, rounds, written=view is views[-1]) for view in views]
            source, steps = views[0], [view.step for view in views]
            if isinstance(command, GatherRows):
                launch = dma.gather_launch(self._isa, source.shape, views[1].shape, source.itemsize, sides, steps)
            elif isinstance(command, ScatterRows):
                launch = dma.scatter_launch(self._isa, source.shape, views[2].shape[0], source.itemsize, sides, steps)
            else:
                launch = dma.copy_launch(self._isa, source.shape, source.itemsize, sides, steps)
        *reads, written = ((view.memory, *addresses.check(view, rounds)) for view in views)
        reads = [read for read in reads if read[0] != DDR or read[2] > self._executable.constant_bytes]
        return Task(launch, reads, [written], index)

    def _parameters(self, command: Compute) -> list[View]:
        if command.op not in self._launchers:
            op = self._executable.ops[command.op]
            self._launchers[command.op] = LAUNCHERS[type(op)](op, self._isa), parameter_layout(op)
        tile = tuple((start, start + size) for start, size in zip(command.origin, command.output.shape, strict=True))
        low, high = self._launchers[command.op][1].span(tile)
        return [View(command.output.memory, command.parameters, (high - low,), (1,), 1)] if high > low else []
