"""What `compare` returns, as data and as a table."""

import html
import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch_tpu.diagnostics.range_use import Spread
from torch_tpu.diagnostics.similarity import Similarity
from torch_tpu.diagnostics.text_table import text_table

_HEAD = ("layer", "op", "precision", "cosine", "euclidean", "SQNR dB")
_BLAME_HEAD = ("inherited dB", "added dB", "effect dB", "share", "clipped", "unused", "dead")
_TEXT_COLUMNS = 3
_LISTED = 3  # layers that the summary names


@dataclass(frozen=True)
class Layer(Similarity):
    """A layer's output on the device, against float. Figures in dB are signal over error, so lower is worse.

    The error is the sum of an `inherited` part, which the float layer would make of the device's inputs, and the part
    that this layer `added`. `effect_db` is that of the model's worst output if nothing but the added part erred, or
    None if it was not measured; `share` is this layer's part of all such effects.

    The rest are fractions: of the values that are `clipped`, of the integer range that is `unused`, and of the channels
    that vary in float but are `dead` on the device. `neighbours` are the layers that must be wider for this
    output to stay wide. `clipping_db` and `rounding_db` are what either would leave of the output if it alone erred.
    `key` names the output in a calibration table, and `ops` are the device's ops that the layer became.
    """

    kind: str
    precision: str
    source: str
    inherited_db: float = math.inf
    added_db: float = math.inf
    effect_db: float | None = None
    share: float = 0.0
    clipped: float = 0.0
    unused: float = 0.0
    dead: float = 0.0
    neighbours: tuple[str, ...] = ()
    clipping_db: float = math.inf
    rounding_db: float = math.inf
    key: str = ""
    ops: tuple[str, ...] = ()

    def findings(self) -> str:
        """What it does to the output, and any sign of why."""
        notes = [f"its own SQNR is {self.added_db:.1f} dB"]
        notes += [f"{self.clipped:.1%} of its values are clipped"] if self.clipped >= 0.005 else []
        notes += [f"{self.dead:.0%} of its channels are rounded to a constant"] if self.dead >= 0.05 else []
        notes += [f"{self.unused:.0%} of its range is unused"] if self.unused >= 0.9 else []
        place = ", ".join(filter(None, (self.kind, self.precision, self.source)))
        share = "" if self.effect_db is None else f" causes {self.share:.0%} of the output's error"
        return f"{self.name} ({place}){share}: {', '.join(notes)}."


@dataclass(frozen=True, repr=False)
class Comparison:
    """Each layer and output against eager. `mismatches` names the integer ops where device and reference differ.

    `spreads` has the histogram of each layer's float values, by its key.
    """

    layers: list[Layer]
    outputs: list[Similarity]
    mismatches: list[str]
    spreads: Mapping[str, Spread] | None = None

    @property
    def bit_exact(self) -> bool:
        return not self.mismatches

    @property
    def blame(self) -> list[Layer]:
        """The layers by their effect on the output, worst first."""
        return sorted(self.layers, key=lambda y: (math.inf if y.effect_db is None else y.effect_db, y.added_db))

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [(*_HEAD, *_BLAME_HEAD)]
        for y in self.layers:
            effect = ("", "") if y.effect_db is None else (f"{y.effect_db:.1f}", _percent(y.share))
            errors = f"{y.inherited_db:.1f}", f"{y.added_db:.1f}", *effect
            ranges = map(_percent, (y.clipped, y.unused, y.dead))
            rows.append((y.name, y.kind, y.precision, *_figures(y), *errors, *ranges))
        return rows + [(y.name, "(output)", "", *_figures(y), *[""] * len(_BLAME_HEAD)) for y in self.outputs]

    def _summary(self) -> list[str]:
        lines = [layer.findings() for layer in self.blame[:_LISTED] if layer.share >= 0.005]
        lines += [_centred(y) for y in self.outputs if y.centred_cosine is not None]
        if self.bit_exact:
            return [*lines, "The device equals the reference on every integer op."]
        return [*lines, f"The device differs from the reference at {', '.join(self.mismatches)}."]

    def __str__(self) -> str:
        rows = self._rows()
        table = text_table(rows, [column >= _TEXT_COLUMNS for column in range(len(rows[0]))])
        return "\n".join([table, *self._summary()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        """Each layer's row is shaded by its share of the output's error."""
        head, *body = self._rows()
        shares = [layer.share for layer in self.layers] + [0.0] * len(self.outputs)
        rows = "".join(
            f'<tr style="background:rgba(230,80,40,{share * 0.6:.2f})">{_cells("td", row)}</tr>'
            for row, share in zip(body, shares, strict=True)
        )
        summary = "".join(f"<p>{html.escape(line)}</p>" for line in self._summary())
        return f"<table><thead><tr>{_cells('th', head)}</tr></thead><tbody>{rows}</tbody></table>{summary}"


def _centred(y: Similarity) -> str:
    return f"{y.name} has a centred cosine of {y.centred_cosine:.4f}{y.part and f' in its part {y.part}'}."


def _figures(y: Similarity) -> tuple[str, str, str]:
    return f"{y.cosine:.6f}", f"{y.euclidean:.4f}", f"{y.sqnr_db:.1f}"


def _percent(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction >= 0.0005 else "<0.1%" if fraction else "-"


def _cells(tag: str, row: tuple[str, ...]) -> str:
    sides = ["left"] * _TEXT_COLUMNS + ["right"] * (len(row) - _TEXT_COLUMNS)
    pairs = zip(row, sides, strict=True)
    return "".join(f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>' for cell, side in pairs)
