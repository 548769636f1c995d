"""CSV in which a layer's name stays text: a cell that a spreadsheet would evaluate gets a leading apostrophe."""

import csv
import io
from collections.abc import Iterable, Sequence


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows([_guarded(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue()


def unguarded(cell: str) -> str:
    return cell.removeprefix("'")


def _guarded(cell: str) -> str:
    cell = cell.encode(errors="backslashreplace").decode()
    return f"'{cell}" if cell[:1].isspace() or cell.startswith(("=", "+", "-", "@", "'")) else cell
