"""What `compare` returns, as data and as a table."""

import html
from dataclasses import dataclass

from torch_tpu.diagnostics.similarity import Similarity


@dataclass(frozen=True)
class Layer(Similarity):
    kind: str
    precision: str
    source: str


@dataclass(frozen=True)
class Comparison:
    """Each layer and output against eager. `mismatches` names the integer ops where the device and the reference differ."""

    layers: list[Layer]
    outputs: list[Similarity]
    mismatches: list[str]

    @property
    def bit_exact(self) -> bool:
        return not self.mismatches

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("layer", "op", "precision", "cosine", "euclidean", "SQNR dB")]
        for row in (*self.layers, *self.outputs):
            labels = (row.kind, row.precision) if isinstance(row, Layer) else ("(output)", "")
            rows.append((row.name, *labels, f"{row.cosine:.6f}", f"{row.euclidean:.4f}", f"{row.sqnr_db:.1f}"))
        return rows

    def _verdict(self) -> str:
        if self.bit_exact:
            return "The device equals the reference on every integer op."
        return f"The device differs from the reference at {', '.join(self.mismatches)}."

    def __str__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligned = (
            [
                cell.ljust(width) if i < 3 else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(row, widths, strict=True))
            ]
            for row in rows
        )
        return "\n".join([*map("  ".join, aligned), self._verdict()])

    def _repr_html_(self) -> str:
        head, *body = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in self._rows())
        rows = "".join(f"<tr>{row}</tr>" for row in body)
        return (
            f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table><p>{html.escape(self._verdict())}</p>"
        )
