"""Compiles kernels on first need, keeps their object code on disk, and loads it.

Object code is filed under a digest of the IR that it came from, so it outlives any edit that leaves a kernel alone.
Emitting IR takes time too, so an index, which belongs to one version of the whole package, remembers those digests.
"""

import contextlib
import functools
import hashlib
import importlib.resources
import os
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from torch_tpu.device_sim.codegen.builder import Builder
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import write_atomically

Emitter = Callable[..., None]

_COMPILER = (llvmlite.__version__, llvm.llvm_version_info)
_DIGEST_BYTES = hashlib.sha256().digest_size

_lock = threading.RLock()
_loaded: dict[Hashable, tuple[int, Any]] = {}  # a kernel's address, and the library that keeps it mapped

# A child must not inherit LLVM in the middle of another thread's work.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def source_digest(package: Path) -> str:
    """Changes with any of the package's source, wherever that lies."""
    return _digest([hashlib.sha256(path.read_bytes()).digest() for path in sorted(package.rglob("*.py"))])


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


_VERSION = source_digest(Path(str(importlib.resources.files("torch_tpu"))))
_RECIPE = _digest(_COMPILER, Path(__file__).read_bytes())  # this file alone says how IR becomes machine code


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
        return str(_machine(isa).emit_assembly(_optimised(_emitted(emit, isa, choices), isa)))


def _load(emit: Emitter, isa: Isa, choices: tuple[Hashable, ...]) -> tuple[int, Any]:
    code = object_code(emit, isa, choices)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(emit.__name__)
    library = builder.link(_linker(), os.urandom(12).hex())  # an interrupted link keeps its name taken
    return library[emit.__name__], library


def object_code(emit: Emitter, isa: Isa, choices: tuple[Hashable, ...]) -> bytes:
    """A kernel's machine code, for any CPU that LLVM knows. It comes from the cache, or is put there."""
    isa = isa._replace(triple=isa.triple or llvm.get_process_triple())
    cache = platformdirs.user_cache_path("torch_tpu") / "kernels"
    entry = cache / "index" / _VERSION / _digest(_RECIPE, emit.__module__, emit.__name__, isa, choices)
    if (known := _read(entry)) and (code := _read(cache / "objects" / known.decode())):
        return code
    text = _emitted(emit, isa, choices)
    name = f"{emit.__name__}-{_digest(_RECIPE, isa.triple, isa.features, text)}"
    code = _read(cache / "objects" / name)
    if code is None:
        code = _machine(isa).emit_object(_optimised(text, isa))
        _write(cache / "objects" / name, code)
    _write(entry, name.encode())
    return code


def _write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError, TpuError):  # without a writable cache, each process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(content).digest() + content)


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, rest = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return rest if hashlib.sha256(rest).digest() == digest else None


def _emitted(emit: Emitter, isa: Isa, choices: tuple[Hashable, ...]) -> str:
    builder = Builder(isa, emit.__name__)
    emit(builder, *choices)
    return str(builder.close())


def _optimised(text: str, isa: Isa) -> Any:
    module, machine = llvm.parse_assembly(text), _machine(isa)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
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
    tuning = ["fast-dpwssd"] * any("vnni" in name for name in isa.features)  # or LLVM splits that instruction in two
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
