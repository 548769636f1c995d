"""Commands as a flat list of integers: the form in a program file, in `cmdbuf.bin` and in exported C.

A command is its opcode, its length in words, its op, its waits as a list, and then:

    DMA           source, target
    GATHER_ROWS   table, indices, target
    COMPUTE       parameters, origin as a list, the number of inputs, the inputs, output
    REPEAT        rounds, length, and then the count's view if it has one
    SCATTER_ROWS  source, positions, target

A list is its length, then its items. A view is memory, offset, itemsize, step, shape as a list, then as many strides.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np

from torch_tpu.ir.commands import Command, Compute, Dma, GatherRows, Repeat, ScatterRows, View
from torch_tpu.ir.errors import VerifyError

DMA, GATHER_ROWS, COMPUTE, REPEAT, SCATTER_ROWS = 1, 2, 3, 4, 5
_OPCODES = {Dma: DMA, GatherRows: GATHER_ROWS, Compute: COMPUTE, Repeat: REPEAT, ScatterRows: SCATTER_ROWS}


def views_of(command: Command) -> tuple[View, ...]:
    """The views that a command reads, and last the one that it writes. A `Repeat` writes none."""
    if isinstance(command, Dma):
        return command.source, command.target
    if isinstance(command, GatherRows):
        return command.table, command.indices, command.target
    if isinstance(command, ScatterRows):
        return command.source, command.positions, command.target
    if isinstance(command, Compute):
        return (*command.inputs, command.output)
    return (command.count_at,) if command.count_at else ()


def command_words(command: Command) -> list[int]:
    words = [_OPCODES[type(command)], 0, command.op]
    if isinstance(command, Repeat):
        words += (0, command.rounds, command.length)
    else:
        words += (len(command.waits), *command.waits)
    if isinstance(command, Compute):
        words += (command.parameters, len(command.origin), *command.origin, len(command.inputs))
    for view in views_of(command):
        words += (view.memory, view.offset, view.itemsize, view.step, len(view.shape), *view.shape, *view.strides)
    words[1] = len(words)
    return words


def encode_commands(commands: Iterable[Command]) -> np.ndarray:
    return np.array([word for command in commands for word in command_words(command)], "<i8")


def decode_commands(array: np.ndarray) -> tuple[Command, ...]:
    """Checks only the encoding. What the commands do is for `device_sim.hazards` to check."""
    words, at = array.tolist(), 0
    commands: list[Command] = []
    while at < len(words):
        try:
            length = words[at + 1]
            if not 4 <= length <= len(words) - at:
                raise ValueError
            rest = iter(words[at + 2 : at + length])
            command = _command(words[at], rest)
            if next(rest, None) is not None:
                raise ValueError
        except (IndexError, StopIteration, ValueError):
            raise VerifyError(f"Command {len(commands)} cannot be decoded. Export the program again.") from None
        commands.append(command)
        at += length
    return tuple(commands)


def _command(opcode: int, words: Iterator[int]) -> Command:
    op, waits = next(words), _take(words, next(words))
    if opcode == DMA:
        return Dma(_view(words), _view(words), op, waits)
    if opcode == GATHER_ROWS:
        return GatherRows(_view(words), _view(words), _view(words), op, waits)
    if opcode == SCATTER_ROWS:
        return ScatterRows(_view(words), _view(words), _view(words), op, waits)
    if opcode == COMPUTE:
        parameters, origin = next(words), _take(words, next(words))
        inputs = [_view(words) for _ in range(next(words))]
        return Compute(op, origin, tuple(inputs), _view(words), parameters, waits)
    if opcode == REPEAT and not waits:
        rounds, length, memory = next(words), next(words), next(words, None)
        return Repeat(rounds, length, op, None if memory is None else _view(chain([memory], words)))
    raise ValueError


def _view(words: Iterator[int]) -> View:
    memory, offset, itemsize, step, rank = islice(words, 5)
    return View(memory, offset, _take(words, rank), _take(words, rank), itemsize, step)


def _take(words: Iterator[int], count: int) -> tuple[int, ...]:
    items = tuple(islice(words, count))
    if len(items) != count:
        raise ValueError
    return items
