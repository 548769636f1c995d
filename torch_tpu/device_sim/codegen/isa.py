"""The CPU paths, and the choice among them."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import llvmlite.binding as llvm
from numpy._core._multiarray_umath import __cpu_features__

from torch_tpu.ir.errors import TpuError, suggestion


class Isa(NamedTuple):
    """A path: the instructions that it may use, and the shape of its register tile."""

    name: str
    features: tuple[str, ...]  # LLVM's names
    register_bits: int  # 256 or 512 on x86 and 128 on Arm, whose instructions it calls by name; 0 for generic IR
    rows: int
    panels: int
    quads: bool = False  # whether it multiplies four bytes by four signed ones in one step
    quad_bias: int = 0  # what that step takes off each of the first four, where it can read them only as signed
    run: int = 1  # steps whose bytes a pixel loads together, where the dot product can pick one from a register
    triple: str = ""  # the host's, unless given

    @property
    def batch(self) -> int:
        """How many vectors of results are best finished together: on x86, those whose bytes fill a register."""
        return 2 if self.register_bits == 256 else self.panels

    @property
    def masks(self) -> bool:
        """Whether any vector can be stored under a mask."""
        return "avx512bw" in self.features


_AVX2 = ("avx2", "fma", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "prfchw")

PATHS = {
    isa.name: isa
    for isa in (
        Isa("avx512vnni", (*_AVX512, "avx512vnni"), 512, 6, 4, quads=True),
        Isa("avx512", _AVX512, 512, 6, 4),
        Isa("avxvnni", (*_AVX2, "avxvnni"), 256, 6, 1, quads=True),
        Isa("avx2", _AVX2, 256, 6, 1),
        Isa("dotprod", ("neon", "dotprod", "lse"), 128, 5, 1, quads=True, quad_bias=128, run=4),
        Isa("portable", (), 0, 4, 1),
    )
}
EMULATED = "-emulated"


@functools.cache
def native_paths() -> tuple[str, ...]:
    """The paths that this CPU runs, fastest first."""
    features = _host_features()
    return tuple(name for name, isa in PATHS.items() if all(features.get(feature) for feature in isa.features))


def _host_features() -> Mapping[str, bool]:
    if llvm.get_process_triple().startswith("x86_64"):
        return llvm.get_host_cpu_features()
    # LLVM cannot list an Arm CPU's features. NumPy asks the kernel, and a CPU with dot products has the other two.
    return dict.fromkeys(PATHS["dotprod"].features, __cpu_features__.get("ASIMDDP", False))


def choose(name: str | None) -> Isa:
    """The named path, or the fastest. With "-emulated" after its name, any path's logic runs on any CPU, slowly."""
    best = PATHS[native_paths()[0]]
    if name is None:
        return best
    isa = PATHS.get(name.removesuffix(EMULATED))
    if isa is None:
        raise TpuError(f"There is no CPU path {name!r}. {suggestion(name, PATHS)}")
    if name.endswith(EMULATED):
        return isa._replace(name=name, features=best.features, register_bits=0)
    if name not in native_paths():
        raise TpuError(f"This CPU lacks the instructions of {name!r}. Use {best.name!r}, or {name + EMULATED!r}.")
    return isa
