"""The simulator, in a Python for 64-bit Arm under QEMU, chooses the dot-product path and equals the reference.

QEMU runs the real instructions, but keeps the host's order of memory accesses and says nothing of speed.
"""

import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.device_sim.hand_plan import half_up, hand_plan
from tests.graph_maker import I16, U8, GraphMaker
from tests.graphs import random_inputs, resnet
from torch_tpu.device_sim import reference
from torch_tpu.device_sim.codegen import isa, jit
from torch_tpu.device_sim.device import Device
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import DType, TensorType
from torch_tpu.lowering.planning import plan

PROJECT = Path(__file__).parents[2]
ROOT = PROJECT / "build" / "arm"
pytestmark = pytest.mark.skipif(
    not (ROOT.exists() and shutil.which("qemu-aarch64")), reason="needs qemu-user, and tests/device_sim/arm_root.sh"
)

RUNNER = """
import pickle, sys
from torch_tpu.device_sim import table, workers
from torch_tpu.device_sim.codegen import isa
from torch_tpu.device_sim.device import Device

table._CYCLES_WORTH_WAKING_A_THREAD, workers.usable = 1, lambda threads: threads
results = [Device(executable).run(arrays, threads=3) for executable, arrays in pickle.load(sys.stdin.buffer)]
pickle.dump((isa.native_paths(), results), sys.stdout.buffer)
"""


def on_arm(cpu, cases):
    python = ["-L", ROOT, "-E", f"PYTHONPATH={ROOT / 'packages'}:{PROJECT}", ROOT / "usr/bin/python3", "-c", RUNNER]
    done = subprocess.run(["qemu-aarch64", "-cpu", cpu, *python], input=pickle.dumps(cases), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def compile_ahead(executables, path, monkeypatch):
    """Fills the cache with Arm code for these programs. Kernels that only a run asks for are left to the emulator."""
    arm = isa.PATHS[path]._replace(triple="aarch64-unknown-linux-gnu")
    monkeypatch.setattr(isa, "choose", lambda name: arm)
    monkeypatch.setattr(jit, "_loaded", {})
    monkeypatch.setattr(jit, "_load", lambda *kernel: (1, jit.object_code(*kernel)))
    for executable in executables:
        Device(executable)


def layers():
    maker, outputs = GraphMaker(), []
    for zero_point, channels in [(0, 16), (128, 20), (7, 44), (255, 3)]:
        x = maker.input((1, 6, 7, channels), TensorType(DType.U8, 0.1, zero_point, 0, 255))
        outputs += [maker.conv(x, 21, (3, 3)), maker.conv(x, 32, (1, 1), weight=DType.I4)]
    x, wide = maker.input((1, 5, 9, 40), U8), maker.input((1, 5, 9, 40), I16)
    outputs += [maker.conv(x, 40, (3, 3), groups=40), maker.conv(wide, 17, (1, 1)), maker.matmul(x, x, transposed=True)]
    outputs += [maker.softmax(wide), maker.norm(wide), maker.unary(x), maker.unary(wide)]
    return hand_plan(half_up(maker.finish(outputs)))


def test_programs_are_exact_on_the_dot_product_path(monkeypatch):
    executables = [layers(), plan(half_up(resnet(size=32, width=8, classes=10)), Target.preset("mcu"))]
    cases = [(executable, random_inputs(executable.graph)) for executable in executables]
    compile_ahead(executables, "dotprod", monkeypatch)
    paths, results = on_arm("cortex-a76", cases)  # the core of a Raspberry Pi 5
    assert paths == ("dotprod", "portable")
    for (executable, arrays), outputs in zip(cases, results, strict=True):
        for found, wanted in zip(outputs, reference.run(executable.graph, arrays), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_a_core_without_dot_products_takes_the_portable_path(monkeypatch):
    maker = GraphMaker()
    executable = hand_plan(half_up(maker.finish([maker.conv(maker.input((1, 6, 7, 20), U8), 21, (3, 3))])))
    arrays = random_inputs(executable.graph)
    compile_ahead([executable], "portable", monkeypatch)
    paths, [[found]] = on_arm("cortex-a72", [(executable, arrays)])
    assert paths == ("portable",)
    np.testing.assert_array_equal(found, reference.run(executable.graph, arrays)[0], strict=True)
