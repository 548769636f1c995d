"""`torch-tpu table`: prints, merges and converts calibration tables."""

from pathlib import Path
from typing import Annotated

import typer

from torch_tpu.cli import output
from torch_tpu.cli.options import output_option
from torch_tpu.cli.output import Result
from torch_tpu.ir.errors import TpuError


def table(
    tables: Annotated[list[Path], typer.Argument(metavar="TABLE...", help="Ours, or in TPU-MLIR's text form.")],
    path: Annotated[Path | None, output_option("Write the result here, in place of printing it.")] = None,
    tpu_mlir: Annotated[bool, typer.Option("--tpu-mlir", help="Write TPU-MLIR's text form.")] = False,
    method: Annotated[str | None, typer.Option(metavar="NAME", help="Choose the ranges again by this method.")] = None,
    ranges: Annotated[Path | None, typer.Option(metavar="TABLE", help="Take the ranges that this table has.")] = None,
) -> Result:
    """Prints a calibration table, merges several, or converts to and from TPU-MLIR's form."""
    from torch_tpu.quant.calibration.table import CalibrationTable

    if tpu_mlir and path is None:
        raise TpuError("--tpu-mlir says how to write the table. Name the file with --output.")
    first, *others = map(CalibrationTable.load, tables)
    found = first.merge(*others) if others else first
    found = found if method is None else found.with_method(method)
    found = found if ranges is None else found.with_ranges(CalibrationTable.load(ranges))
    if path is not None:
        (found.save_tpu_mlir if tpu_mlir else found.save)(path)
        return Result({"table": path, "tensors": len(found)}, [f"Wrote {path}: {len(found):,} tensors' ranges."])
    header = ("tensor", "low", "high", "threshold", "min", "max")
    rows = [(key, *chosen, seen.minimum, seen.maximum) for key, (chosen, seen) in found._contents.entries.items()]
    return Result({"ranges": [dict(zip(header, row, strict=True)) for row in rows]}, [output.table(header, rows)])
