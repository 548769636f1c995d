"""`torch-tpu tensors`: reads and compares dumps, golden folders and memory images."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torch_tpu.cli import output
from torch_tpu.cli.options import output_option
from torch_tpu.cli.output import Result
from torch_tpu.ir.errors import TpuError, suggestion

if TYPE_CHECKING:
    from torch_tpu.diagnostics.dumps import Tensors

_ANY = "An .npz or .npy file, a golden folder, or a raw memory image."
Dump = Annotated[Path, typer.Argument(metavar="DUMP", help=_ANY, show_default=False)]
Name = Annotated[str, typer.Argument(metavar="NAME", help="A tensor's name.", show_default=False)]
Layout = Annotated[
    Path | None,
    typer.Option("--program", metavar="PATH", help="The program or golden folder that a memory image comes from."),
]
Sample = Annotated[int, typer.Option("--sample", metavar="N", min=0, help="Which sample of a golden folder.")]


def list_(dump: Dump, program: Layout = None, sample: Sample = 0) -> Result:
    """Lists each tensor's name, type, shape and range."""
    from torch_tpu.diagnostics.dumps import Summary, summary

    found = [summary(*item) for item in _open(dump, program, sample).items()]
    return Result({"tensors": found}, [output.table(Summary._fields, map(Summary.row, found))])


def show(
    dump: Dump,
    name: Name,
    program: Layout = None,
    sample: Sample = 0,
    part: Annotated[str | None, typer.Option("--slice", metavar="INDEX", help="As in NumPy: 0,2:4,:,-1.")] = None,
    whole: Annotated[bool, typer.Option("--all", help="Print every value of a large tensor.")] = False,
) -> Result:
    """Prints one tensor."""
    import sys

    import numpy as np

    from torch_tpu.diagnostics.dumps import Summary, portable, summary

    array = portable(_one(_open(dump, program, sample), name, dump))
    try:
        array = np.asarray(array[tuple(map(_index, part.strip("[]").split(",")))]) if part else array
    except (IndexError, TypeError, ValueError):
        raise TpuError(
            f"--slice {part} does not index the shape {list(array.shape)}. Write it as 0,2:4,:,-1."
        ) from None
    found, values = summary(name, array), np.array2string(array, 120, threshold=sys.maxsize if whole else 1000)
    return Result({**found._asdict(), "values": array}, [output.table(Summary._fields, [found.row()]), "", values])


def compare(
    expected: Annotated[Path, typer.Argument(metavar="EXPECTED", help=_ANY, show_default=False)],
    got: Annotated[Path, typer.Argument(metavar="GOT", help="The same.", show_default=False)],
    program: Layout = None,
    sample: Sample = 0,
    tolerance: Annotated[
        float | None, typer.Option(metavar="X", min=0, help="The error allowed a float, over its tensor's largest.")
    ] = None,
    min_cosine: Annotated[
        float | None, typer.Option(metavar="X", min=-1, max=1, help="Judge by cosine alone, as for quantised dumps.")
    ] = None,
) -> Result:
    """Compares the tensors that two dumps share, and names the first that differs. Exits with 1 if one does.

    Against a golden folder, a memory image's weights are checked too, and faults are given by address.
    """
    from torch_tpu.diagnostics import dumps
    from torch_tpu.diagnostics.similarity import similarity

    expected, got = (got, expected) if got.is_dir() and _is_image(expected) else (expected, got)
    if expected.is_dir() and _is_image(got) and tolerance is None and min_cosine is None:
        return _compare_image(expected, got, sample)
    sides = [_open(path, program or (expected if expected.is_dir() else None), sample) for path in (expected, got)]
    rows: list[dict[str, Any]] = []
    for found in dumps.differences(sides[0], sides[1], tolerance):
        cosine = similarity(found.name, *(side[found.name].astype(float) for side in sides)).cosine
        matches = not found.wrong if min_cosine is None else cosine >= min_cosine
        rows.append({**found._asdict(), "cosine": cosine, "matches": matches})
    first = next((row["name"] for row in rows if not row["matches"]), None)
    alone = [[name for name in side if name not in other] for side, other in (sides, sides[::-1])]
    cells = [
        (r["name"], r["size"], r["wrong"], r["max_error"], f"{r['cosine']:.6f}", "" if r["matches"] else "DIFFERS")
        for r in rows
    ]
    text = [output.table(("tensor", "values", "wrong", "max error", "cosine", ""), cells), ""]
    text += [
        f"{len(names):,} more are only in {path}." for names, path in zip(alone, (expected, got), strict=True) if names
    ]
    text += [] if first is None else [f"The first tensor that differs is {first}."]
    text.append(f"{sum(row['matches'] for row in rows):,} of {len(rows):,} tensors match.")
    facts = {"first_wrong": first, "tensors": rows, "only_expected": alone[0], "only_got": alone[1]}
    return Result(facts, text, passed=first is None)


def extract(
    dump: Dump,
    path: Annotated[Path, output_option("The .npz file to write.")],
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Names or globs. With none, every tensor.")
    ] = None,
    program: Layout = None,
    sample: Sample = 0,
) -> Result:
    """Copies tensors to an .npz file. From a memory image, it reads them by address."""
    from torch_tpu.diagnostics.dumps import write_npz

    tensors, chosen = _open(dump, program, sample), set[str]()
    for pattern in names or ["*"]:
        matching = [pattern] if pattern in tensors else [name for name in tensors if fnmatchcase(name, pattern)]
        if not matching:
            raise TpuError(f"{dump} has no tensor {pattern!r}. {suggestion(pattern, tensors)}")
        chosen.update(matching)
    kept = {name: array for name, array in tensors.items() if name in chosen}
    write_npz(path, kept)
    return Result({"file": path, "tensors": list(kept)}, [f"Wrote {path}: {len(kept):,} tensors."])


def to_bin(
    dump: Dump,
    name: Name,
    path: Annotated[Path, output_option("The raw file to write.")],
    program: Layout = None,
    sample: Sample = 0,
) -> Result:
    """Writes one tensor's bytes: dense, in its own type, little-endian."""
    from torch_tpu.ir.files import write_atomically

    array = _one(_open(dump, program, sample), name, dump)
    write_atomically(path, (array.byteswap() if array.dtype.byteorder == ">" else array).tobytes())
    facts = {"file": path, "bytes": array.nbytes, "dtype": array.dtype.name, "shape": array.shape}
    return Result(facts, [f"Wrote {path}: {array.nbytes:,} bytes of {array.dtype.name}{list(array.shape)}."])


def _is_image(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() not in (".npz", ".npy")


def _open(path: Path, program: Path | None, sample: int) -> "Tensors":
    from torch_tpu.cli.job import open_program
    from torch_tpu.diagnostics import dumps
    from torch_tpu.exporters.golden import read_vectors
    from torch_tpu.program import executable_of

    if path.is_dir():
        return read_vectors(path, sample)
    if not _is_image(path):
        return dumps.read_npz(path) if path.suffix.lower() == ".npz" else {"array": dumps.read_npy(path)}
    if program is None:
        raise TpuError(f"{path} is no .npz or .npy file. If it is a memory image, name its program with --program.")
    executable = executable_of(open_program(program))
    return dumps.extract(executable, dumps.read_bytes(path, "memory image", executable.memory_bytes[0], or_more=True))


def _one(tensors: "Tensors", name: str, dump: Path) -> Any:
    if name not in tensors:
        raise TpuError(f"{dump} has no tensor {name!r}. {suggestion(name, tensors)}")
    return tensors[name]


def _index(text: str) -> Any:
    parts = [int(part) if part.strip() else None for part in text.replace("...", "").split(":")]
    return ... if text.strip() == "..." else slice(*parts) if len(parts) > 1 else int(text)


def _compare_image(folder: Path, image: Path, sample: int) -> Result:
    from torch_tpu.exporters.golden import compare_image

    found = compare_image(folder, image, sample)
    rows = [(c.layer, c.tensor, f"{c.address:#010x}", c.size, c.wrong, c.max_error) for c in found.layers]
    text = [output.table(("layer", "tensor", "address", "values", "wrong", "max error"), rows), "", str(found)]
    first = found.first_wrong or next(iter(found.constants), None)
    facts = {"first_wrong": first and first.layer, "constants": found.constants, "tensors": found.layers}
    return Result(facts, text, found.passed)
