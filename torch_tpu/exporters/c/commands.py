"""An executable's commands as C statements, and its constants in the kernels' layouts."""

from collections.abc import Iterator

import numpy as np

from torch_tpu.exporters.c.calls import Call
from torch_tpu.exporters.c.kernels import Tile, layer_of, transfers
from torch_tpu.exporters.c.listing import Listing
from torch_tpu.exporters.c.memories import Memories
from torch_tpu.ir import cost, ops
from torch_tpu.ir.commands import Compute, Dma, GatherRows, Repeat, Transfer
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.graph import Scan
from torch_tpu.ir.packing import pack_constant

PART_COMMANDS = 64  # in one function: a compiler's time grows faster than a function's length


class Commands:
    """`main` calls the `parts`, which make the calls. There are `engines` DMA engines to wait for."""

    def __init__(self, executable: Executable, memories: Memories, listing: Listing) -> None:
        self._executable, self._memories, self._listing = executable, memories, listing
        self._layers = {op: layer_of(op) for op in executable.ops if not isinstance(op, ops.Movement | Scan)}
        self._numbers = {op: number for number, op in enumerate(self._layers)}
        self.layer_names = [op.name for op in self._layers]
        self.engines = 0 if executable.target.in_place else len(executable.target.memories)
        self.parts: list[list[str]] = []
        self.main = list(self._main())

    def constants(self) -> bytes:
        image = np.zeros(self._executable.constant_bytes, np.uint8)
        for offset, nbytes, content in self._executable.constants:
            packed = self._layers[content].parameters if isinstance(content, ops.Op) else pack_constant(content)
            image[offset : offset + nbytes] = packed
        return image.tobytes()

    def _main(self) -> Iterator[str]:
        commands, done = self._executable.commands, 0
        for index, command in enumerate(commands):
            if isinstance(command, Repeat):
                yield from self._in_parts(done, index, "0")
                done, rounds = index + 1 + command.length, str(command.rounds)
                if command.count_at:
                    count = self._listing.pointer(self._memories.array(command.count_at).pointer)
                    rounds = f"tpu_min(tpu_word({count}, 0), {rounds})"
                yield "tpu_drain();"
                yield f"for (int32_t turn = 0, turns = {rounds}; turn < turns; turn++) {{"
                yield from (f"    {line}" for line in (*self._in_parts(index + 1, done, "turn"), "tpu_drain();"))
                yield "}"
        yield from self._in_parts(done, len(commands), "0")

    def _in_parts(self, start: int, end: int, turn: str) -> Iterator[str]:
        for first in range(start, end, PART_COMMANDS):
            indices = range(first, min(first + PART_COMMANDS, end))
            self.parts.append([line for index in indices for line in self._statements(index)])
            yield f"TRY(part{len(self.parts) - 1}(memory, {turn}));"

    def _statements(self, index: int) -> Iterator[str]:
        e, command = self._executable, self._executable.commands[index]
        assert not isinstance(command, Repeat)
        op = e.ops[command.op]
        for earlier in command.waits:
            if (engine := cost.engine(e.commands[earlier], e.target)) < self.engines:
                yield f"tpu_dma_wait({engine}, {earlier});"
        if isinstance(command, Compute):
            yield from (self._listing.statement(call, op.name) for call in self._layers[op].calls(self._tile(command)))
            yield f"AFTER({self._numbers[op]});"
            return
        engine = cost.engine(command, e.target) if self.engines else transfers.PROCESSOR
        if self.engines and not isinstance(command, Dma):  # the processor reads the indices, which may be on their way
            yield f"tpu_dma_wait({engine}, TPU_ALL_COPIES);"
        yield self._listing.statement(self._transfer(command, engine, index), op.name)

    def _tile(self, command: Compute) -> Tile:
        op, memories = self._executable.ops[command.op], self._memories
        inputs = tuple(map(memories.array, command.inputs, op.inputs))
        out = memories.array(command.output, op.output)
        has_parameters = self._layers[op].parameters.size
        parameters = memories.pointer(command.output.memory, command.parameters) if has_parameters else out.pointer
        return Tile(command.origin, out, inputs, parameters)

    def _transfer(self, command: Transfer, engine: int, index: int) -> Call:
        array = self._memories.array
        if isinstance(command, Dma):
            return transfers.copy(array(command.target), array(command.source), engine, index)
        if isinstance(command, GatherRows):
            return transfers.gather(array(command.target), array(command.table), array(command.indices), engine, index)
        return transfers.scatter(array(command.target), array(command.source), array(command.positions), engine, index)
