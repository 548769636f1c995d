"""Rows as aligned text."""

import sys
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table


def text_table(rows: Sequence[Sequence[str]], to_the_right: Sequence[bool]) -> str:
    """No cell is wrapped, cut or read as markup, whatever the terminal's width."""
    grid = Table.grid(*(Column(justify="right" if right else "left") for right in to_the_right), padding=(0, 2))
    for row in rows:
        grid.add_row(*row)
    lines = Console(width=sys.maxsize, markup=False, emoji=False, highlight=False).render_lines(grid, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)
