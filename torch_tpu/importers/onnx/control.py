"""The modules for Scan and Loop, whose bodies are modules too."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan


class Scan(nn.Module):
    """Takes the states, the sequences, and then the outer values that the body reads."""

    def __init__(self, name: str, body: nn.Module, inputs: int, outputs: int, attributes: dict[str, Any]) -> None:
        super().__init__()
        self._tpu_name, self.body, self.inputs = name, body, inputs
        self.states = inputs - attributes["num_scan_inputs"]
        self.reads = _walks(attributes, "input", inputs - self.states)
        self.writes = _walks(attributes, "output", outputs - self.states)

    def forward(self, *values: Any) -> Any:
        states, captured = list(values[: self.states]), values[self.inputs :]
        sequences = [
            x.movedim(axis, 0).flip(0) if backwards else x.movedim(axis, 0)
            for x, (axis, backwards) in zip(values[self.states : self.inputs], self.reads, strict=True)
        ]
        if torch.compiler.is_compiling() and states and not captured:  # the device has such a loop; others unroll
            states, stacks = scan(self._step, [_own(x) for x in states], sequences)
        else:
            rows = []
            for index in range(sequences[0].shape[0]):
                results = self.body(*states, *[x[index] for x in sequences], *captured)
                states = list(results[: self.states])
                rows.append(results[self.states :])
            stacks = _stacked(rows, len(self.writes), sequences[0].device)
        ordered = [
            (y.flip(0) if backwards else y).movedim(0, axis)
            for y, (axis, backwards) in zip(stacks, self.writes, strict=True)
        ]
        return *states, *ordered

    def _step(self, states: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = [_own(y) for y in self.body(*states, *rows)]
        return results[: self.states], results[self.states :]


class Loop(nn.Module):
    """Takes the count, the condition, the states, and then the outer values that the body reads.

    Unless it `may_stop`, the condition is never read again, so that a fixed count unrolls with no graph break.
    """

    def __init__(self, name: str, body: nn.Module, inputs: int, outputs: int, may_stop: bool) -> None:
        super().__init__()
        self._tpu_name, self.body, self.may_stop = name, body, may_stop
        self.states, self.stacks = inputs - 2, outputs - (inputs - 2)

    def forward(self, count: Any, condition: Any, *values: Any) -> Any:
        states, captured, rows = values[: self.states], values[self.states :], []
        device = next((x.device for x in values if isinstance(x, Tensor)), None)
        goes_on = condition is None or only_value(condition)
        for index in itertools.count() if count is None else range(only_value(count)):
            if not goes_on:
                break
            step = [torch.tensor(value, device=device) for value in (index, True)]
            results = self.body(*step, *states, *captured)
            goes_on, states = not self.may_stop or only_value(results[0]), results[1 : 1 + self.states]
            rows.append(results[1 + self.states :])
        return *states, *_stacked(rows, self.stacks, device)


def only_value(value: Any) -> Any:
    """The number in a tensor or a nested list of one element."""
    while isinstance(value, list):
        (value,) = value
    return value.item() if isinstance(value, Tensor) else value


def _walks(attributes: dict[str, Any], side: str, count: int) -> list[tuple[int, int]]:
    """The axis of each sequence, and whether it runs backwards."""
    axes, directions = (attributes.get(f"scan_{side}_{key}", [0] * count) for key in ("axes", "directions"))
    return list(zip(axes, directions, strict=True))


def _own(x: Tensor) -> Tensor:
    """torch's scan lets no two tensors share memory, and no state change its strides."""
    return x.clone(memory_format=torch.contiguous_format)


def _stacked(rows: Sequence[Sequence[Tensor]], count: int, device: Any) -> list[Tensor]:
    return [
        torch.stack([row[column] for row in rows]) if rows else torch.zeros(0, device=device) for column in range(count)
    ]
