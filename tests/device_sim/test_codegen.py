"""The CPU paths compile to the instructions that they promise, and the kernel cache cannot serve wrong code."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import torch_tpu
from torch_tpu.device_sim.codegen import isa, jit
from torch_tpu.device_sim.kernels import loop
from torch_tpu.device_sim.kernels.windowed import products
from torch_tpu.ir.errors import TpuError


def product_loop(mode):
    return products.Loop(mode, flushes=False, steps=2 if mode == "pairs" else 1)


def x86(name):
    return isa.PATHS[name]._replace(triple="x86_64-unknown-linux-gnu")


@pytest.mark.parametrize(
    ("path", "mode", "instruction", "register"),
    [
        ("avx512vnni", "quads", "vpdpbusd", "zmm"),
        ("avx512", "pairs", "vpmaddwd", "zmm"),
        ("avxvnni", "quads", "vpdpbusd", "ymm"),
        ("avxvnni", "pairs", "vpdpwssd", "ymm"),
        ("avx2", "pairs", "vpmaddwd", "ymm"),
    ],
)
def test_each_path_uses_its_dot_product_and_never_the_one_that_saturates(path, mode, instruction, register):
    text = jit.assembly(products.multiply, x86(path), product_loop(mode))
    uses = [line for line in text.splitlines() if instruction in line.split()]
    assert len(uses) >= isa.PATHS[path].rows * isa.PATHS[path].panels and all(register in line for line in uses)
    assert "pmaddubsw" not in text and "vpdpbusds" not in text and ("zmm" in text) == (register == "zmm")
    assert path != "avxvnni" or all("{vex}" in line for line in uses)  # the other encoding needs AVX-512


@pytest.mark.parametrize(("mode", "instruction"), [("quads", "sdot"), ("pairs", "smlal")])
def test_the_arm_path_compiles_for_apple_silicon(mode, instruction):
    text = jit.assembly(
        products.multiply, isa.PATHS["dotprod"]._replace(triple="arm64-apple-darwin"), product_loop(mode)
    )
    assert text.count(instruction) >= 80


def test_arm_threads_meet_with_acquire_and_release_order():
    text = jit.assembly(loop.command_loop, isa.PATHS["dotprod"]._replace(triple="aarch64-unknown-linux-gnu"))
    assert {"ldar", "ldsmaxal", "ldaddal", "isb"} <= set(text.split())


def test_an_unknown_or_missing_path_is_refused(monkeypatch):
    with pytest.raises(TpuError, match="Did you mean 'avx2'"):
        isa.choose("avx_2")
    monkeypatch.setattr(isa, "native_paths", lambda: ("portable",))
    with pytest.raises(TpuError, match="lacks the instructions of 'avx2'"):
        isa.choose("avx2")
    assert isa.choose(None).name == "portable"


SCRIPT = """
import ctypes, sys
from torch_tpu.device_sim.codegen import isa, jit
import torch_tpu.device_sim.device

def add_seven(k):
    print("emitted")
    k.fault.set(k.arguments[0] + 7)

optimised = jit._optimised
jit._optimised = lambda *args: print("compiled") or optimised(*args)
# an edit

print(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(jit.kernel(add_seven, isa.choose(None)))(35))
assert "torch" not in sys.modules
"""


def run_with_cache(folder, script=SCRIPT):
    environment = {**os.environ, "XDG_CACHE_HOME": str(folder)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_later_process_loads_the_cache_and_replaces_a_damaged_file(tmp_path):
    assert run_with_cache(tmp_path) == ["emitted", "compiled", "42"]
    assert run_with_cache(tmp_path) == ["42"]
    (cached,) = tmp_path.rglob("add_seven*")
    cached.write_bytes(cached.read_bytes()[:-40])
    assert run_with_cache(tmp_path) == ["emitted", "compiled", "42"]
    assert run_with_cache(tmp_path) == ["42"]


def test_after_an_edit_only_a_kernel_that_changed_is_compiled_again(tmp_path):
    run_with_cache(tmp_path)
    assert run_with_cache(tmp_path, SCRIPT.replace("# an edit", "jit._VERSION = 'b'")) == ["emitted", "42"]
    changed = SCRIPT.replace("# an edit", "jit._VERSION = 'c'").replace("+ 7", "+ 8")
    assert run_with_cache(tmp_path, changed) == ["emitted", "compiled", "43"]


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert run_with_cache(tmp_path / "file") == ["emitted", "compiled", "42"]


SCATTERED = """
import ctypes, mmap
from torch_tpu.device_sim.codegen import isa, jit
from torch_tpu.device_sim.codegen.values import F32, I64

def scaled(k, factor):
    k.fault.set(k.call("powf", F32, k.arguments[0].to(F32) * (factor + 0.5), k.arguments[1].to(F32)).to(I64))

def run(factor):
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(jit.kernel(scaled, isa.choose(None), factor))(2, 2)

def reserve(nbytes):
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE, prot=0)

run(0)
kept = [reserve(mmap.PAGESIZE) for _ in range(20_000)]
for _ in range(12):
    kept += [reserve(3 * 2**30), *(reserve(mmap.PAGESIZE) for _ in range(1000))]
for page in kept[20_999::1001]:
    page.close()
print(*map(run, (1, 2, 3)))
"""


def test_a_kernel_links_when_the_free_pages_lie_gigabytes_apart(tmp_path):
    assert run_with_cache(tmp_path, SCATTERED) == ["9", "25", "49"]


def test_an_edit_of_a_source_in_any_folder_renames_the_index(tmp_path):
    assert jit.source_digest(Path(torch_tpu.__file__).parent) == jit._VERSION
    digests = {jit.source_digest(tmp_path)}
    for name, text in [("a.py", "1"), ("a.py", "2"), ("new/folder/b.py", "")]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        digests.add(jit.source_digest(tmp_path))
    assert len(digests) == 4
