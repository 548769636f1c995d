"""Which files in a C folder or a golden folder are ours, also where version 0.1.0 wrote them and kept no record."""

import json
import re
from contextlib import AbstractContextManager
from pathlib import Path

from torch_tpu.exporters.folders import Write, digest, replacing_files
from torch_tpu.ir.files import PathLike

_PORT_FILE = "tpu_port.c"
_FIRST_C_DIGESTS = {
    "Makefile": "d1daa96db0127cd3",
    "tpu_kernels.c": "089f10bead5d45c4",
    "tpu_port.c": "0a377f86b76193cd",
    "tpu_port.h": "5f05e30c82bf194b",
    "tpu_runtime.c": "ba08940e5042bcc0",
    "tpu_runtime.h": "eb6da0d187c225c9",
}
_FIRST_C_OPENINGS = {
    "model.c": b"/* The program's ops, commands and memories. */",
    "model.h": b"/* A program for the target ",
    "model_constants.c": b"/* Packed weights, biases, multipliers and tables,",
    "self_test.c": b"/* Runs one sample, and compares every output byte with the reference executor's.",
}
_GOLDEN_FILE = re.compile(
    r"manifest\.json|program\.tpu|weight\.bin|cmdbuf\.bin|neuron_map\.csv"
    r"|sample\d+/(input|\d{4,}_[\w-]*)\.(bin|npy)|weights/\d{4,}_[\w.-]*\.npy"
)


def c_folder(folder: PathLike) -> AbstractContextManager[Write]:
    """An edited port file stays. Any other edited or foreign file is refused."""

    def is_ours(name: str, content: bytes, recorded: bool) -> bool:
        if name in _FIRST_C_OPENINGS:
            return not recorded and content.startswith(_FIRST_C_OPENINGS[name])
        return digest(content)[:16] == _FIRST_C_DIGESTS.get(name)

    return replacing_files(folder, is_ours=is_ours, keep=[_PORT_FILE])


def golden_folder(folder: PathLike) -> AbstractContextManager[Write]:
    """Golden files are edited only to plant a fault, which writing the folder again must undo."""
    listed = _listed_in_manifest(Path(folder))

    def is_ours(name: str, content: bytes, recorded: bool) -> bool:
        return bool(_GOLDEN_FILE.fullmatch(name)) and (recorded or bool(listed))

    return replacing_files(folder, is_ours=is_ours, obsolete=listed)


def _listed_in_manifest(root: Path) -> set[str]:
    """The vectors and weights that a golden manifest names. There are none if the folder has no such manifest."""
    try:
        manifest = json.loads((root / "manifest.json").read_bytes())
        vectors = ["input.bin", *(f"{x['file']}.{kind}" for x in manifest["tensors"] for kind in ("bin", "npy"))]
        samples = [path.name for path in root.glob("sample*") if path.name[6:].isdecimal()]
        names = [f"{sample}/{name}" for sample in samples if int(sample[6:]) < manifest["samples"] for name in vectors]
        names += re.findall(r'"(weights/[^"]*)"', json.dumps(manifest["layers"]))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return set()
    return {"manifest.json", *filter(_GOLDEN_FILE.fullmatch, names)}
