"""Compiles kernels on first need, keeps their object code on disk, and loads it."""

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from torch_tpu.device_sim.codegen.builder import Builder
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import write_atomically

Emitter = Callable[..., None]

_PACKAGE = Path(__file__).parents[2]
_SOURCES = ("device_sim/codegen/*.py", "device_sim/kernels/*.py", "ir/ops/*.py", "ir/tensors.py", "ir/packing.py")
_DIGEST_BYTES = hashlib.sha256().digest_size

_lock = threading.RLock()
_loaded: dict[Hashable, tuple[int, Any]] = {}  # a kernel's address, and the library that keeps it mapped

# A child must not inherit LLVM in the middle of another thread's work.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def source_digest(package: Path) -> str:
    """Names everything that decides the machine code, apart from a kernel's own choices."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.llvm_version_info} {llvm.get_process_triple()}".encode())
    for path in sorted(path for pattern in _SOURCES for path in package.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


_VERSION = source_digest(_PACKAGE)


def kernel(emit: Emitter, isa: Isa, *choices: Hashable) -> int:
    """The address of the code that `emit(builder, *choices)` describes. The choices' reprs must identify them."""
    key = (emit, isa, choices)
    if key not in _loaded:
        with _lock:
            if key not in _loaded:
                _loaded[key] = _load(emit, isa, choices)
    return _loaded[key][0]


def assembly(emit: Emitter, isa: Isa, *choices: Hashable) -> str:
    """A kernel's assembly text, for any CPU that LLVM knows."""
    with _lock:
        return str(_machine(isa).emit_assembly(_optimised(emit, isa, choices)))


def _load(emit: Emitter, isa: Isa, choices: tuple[Hashable, ...]) -> tuple[int, Any]:
    name = hashlib.sha256(repr((emit.__module__, emit.__name__, isa, choices)).encode()).hexdigest()[:24]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(home, "torch_tpu", "kernels", _VERSION, f"{emit.__name__}-{name}")
    code = _read(path)
    if code is None:
        code = _machine(isa).emit_object(_optimised(emit, isa, choices))
        with contextlib.suppress(OSError, TpuError):  # without a writable cache, each process compiles for itself
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, hashlib.sha256(code).digest() + code)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(emit.__name__)
    library = builder.link(_linker(), f"{name}-{os.urandom(4).hex()}")  # an interrupted link keeps its name taken
    return library[emit.__name__], library


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _optimised(emit: Emitter, isa: Isa, choices: tuple[Hashable, ...]) -> Any:
    builder, machine = Builder(isa, emit.__name__), _machine(isa)
    emit(builder, *choices)
    source = builder.close()
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    module = llvm.parse_assembly(str(source))
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


@functools.cache
def _machine(isa: Isa) -> Any:
    _initialise()
    target = llvm.Target.from_triple(isa.triple or llvm.get_process_triple())
    tuning = ["fast-dpwssd"] * ("avx512vnni" in isa.features)  # or LLVM splits that instruction in two
    features = ",".join(f"+{feature}" for feature in (*isa.features, *tuning))
    return target.create_target_machine(features=features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> Any:
    _initialise()
    # JITLink maps a kernel's code and constants as one block. The default linker may put them too far apart, and abort.
    return llvm.create_lljit_compiler(use_jit_link=True)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
