"""From each layer's error and cost at each precision to an order of mixes, from the cheapest to the most exact."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch_tpu.ir.precisions import LADDER

Mix = dict[str, str]  # a precision for each layer's name
_WIDE = LADDER[2:]


class Choices(NamedTuple):
    """By precision: the power of the error that a layer causes in the model's output, and the cycles that it takes.

    `readers` choose the type of its output. A model's input has readers and errors, but no cycles and no precision.
    """

    errors: dict[str, float]
    cycles: dict[str, float]
    readers: tuple[str, ...]

    @property
    def four_bits_pay(self) -> bool:
        """They save only DMA, which most often hides behind the layer's compute."""
        return self.cycles.get("w4a8", 0.0) < self.cycles.get("int8", math.inf)

    @property
    def cheapest(self) -> str:
        return next(name for name in LADDER if name in self.errors and (name != "w4a8" or self.four_bits_pay))


class Frontier(Sequence[Mix]):
    """Each mix is the one before with one more widening: that which removes most error for its cycles."""

    def __init__(self, layers: Mapping[str, Choices], ladder: Sequence[str]) -> None:
        self.layers, self.ladder = layers, ladder
        self._first = {name: each.cheapest for name, each in layers.items()}
        steps = [(-worth, name, precision) for name in layers for worth, precision in self._steps(name)]
        self._widenings = [step[1:] for step in sorted(steps, key=lambda step: step[0])]

    def __len__(self) -> int:
        return len(self._widenings) + 1

    def __getitem__(self, count: int) -> Mix:  # type: ignore[override]
        if not 0 <= count < len(self):
            raise IndexError(count)
        chosen = self._first | dict(self._widenings[:count])
        mix = {name: precision for name, precision in chosen.items() if self.layers[name].cycles}
        for name, precision in chosen.items():
            for reader in self.layers[name].readers if precision in _WIDE else ():
                mix[reader] = max(mix.get(reader, precision), precision, key=LADDER.index)
        return mix

    def narrowings(self, mix: Mix) -> list[tuple[str, str]]:
        """Every cheaper precision for each layer of a mix: first those that save most cycles for their error."""
        moves = []
        for name, now in mix.items():
            errors, cycles, _ = layer = self.layers.get(name) or Choices({}, {}, ())
            for precision in self.ladder[: self.ladder.index(now)]:
                if precision in cycles and now in cycles:
                    loss = max(errors[precision] - errors[now], 0.0) / max(cycles[now] - cycles[precision], 1.0)
                    moves.append((precision == "w4a8" and not layer.four_bits_pay, loss, name, precision))
                elif precision != "w4a8":
                    moves.append((False, 0.0, name, precision))
        return [move[2:] for move in sorted(moves, key=lambda move: move[:2])]

    def _price(self, name: str, precision: str) -> float:
        """A layer's own cycles, and what its readers take more to keep its output wide."""
        layer = self.layers[name]
        readers = [self.layers[x].cycles for x in layer.readers if precision in _WIDE and x in self.layers]
        more = sum(cycles[precision] - min(cycles.values()) for cycles in readers if precision in cycles)
        return layer.cycles.get(precision, 0.0) + more

    def _steps(self, name: str) -> Iterator[tuple[float, str]]:
        """Along the layer's convex hull of error against price, so each step is worth less than the last."""
        errors, now, most = self.layers[name].errors, self._first[name], math.inf
        while better := [precision for precision in errors if errors[precision] < errors[now] and precision != "w4a8"]:
            worth = {
                precision: (errors[now] - errors[precision])
                / max(self._price(name, precision) - self._price(name, now), 1.0)
                for precision in better
            }
            now = max(worth, key=worth.__getitem__)
            yield (most := min(most, worth[now])), now
