"""The exported C on a Cortex-M4 and an M55, in QEMU, against CMSIS-NN's recorded figures.

    python -m benchmarks.cortex_m [--models DS-CNN ...] [--precisions int8 int16 w4a8] [--ports float] [--layers]
    python -m benchmarks.cortex_m --random 50     # random programs on all three paths

It needs arm-none-eabi-gcc and qemu-system-arm. Counts are instructions, not cycles, and they repeat exactly.
"""

import argparse
import tempfile
from typing import NamedTuple

import torch

import torch_tpu
from benchmarks.tiny_models import MODELS
from tests import graphs
from tests.exporters import kernel_cases
from tests.exporters.cortex_m import CORES, emulate
from torch_tpu.exporters.c.source import write_c
from torch_tpu.lowering.planning import plan


class Peer(NamedTuple):
    """`arena` is the most that one layer's tensors and scratch need."""

    instructions: dict[str, int]
    arena: int
    flash: int


# CMSIS-NN's s8 kernel calls alone, at commit 99f736a, built by arm-none-eabi-gcc 12.2 at -O2 and counted in QEMU 7.2.
CMSIS_NN = {
    "DS-CNN": Peer({"m4": 7_690_000, "m55": 1_810_000}, 16_000, 50_000),
    "ResNet-8": Peer({"m4": 29_840_000, "m55": 4_900_000}, 49_728, 99_500),
    "MobileNet": Peer({"m4": 24_090_000, "m55": 6_550_000}, 55_296, 262_000),
    "autoencoder": Peer({"m4": 593_000, "m55": 153_000}, 768, 291_000),
}
PORTS = {
    "integer": {"integer_inputs": True, "integer_outputs": True},
    "float": {},
    "pixels": {"pixel_input": {"mean": 0.5, "std": 0.25, "layout": "nhwc"}, "integer_outputs": True},
}


def export(name, precision, ports, ram):
    torch.manual_seed(0)
    make, shape = MODELS[name]
    target, x = torch_tpu.Target.preset("cortex-m4").with_local_memory(ram), torch.randn(shape)
    compiled = torch.compile(make().eval(), backend="tpu", options={"target": target, "precision": precision})
    with torch_tpu.calibrate(compiled, method="minmax"):
        compiled(x)
    return torch_tpu.export(compiled, x, **PORTS[ports])


def measure(name, precision, ram, options):
    """The two presets differ only in modelled cycles, so one export serves both cores."""
    program, peer = export(name, precision, options.ports, ram), CMSIS_NN[name]
    for core in ("m4", "m55"):
        with tempfile.TemporaryDirectory() as folder:
            program.to_c(folder)
            ours = emulate(folder, core, *["-DMODEL_HOOK=after_layer"] * options.layers)
        print(
            f"| {name} | {precision} | {ram} | {core} | {'yes' if ours.exact else 'NO'} | {ours.instructions:,} "
            f"| {ours.instructions / peer.instructions[core]:.2f} | {ours.static + ours.stack:,} "
            f"| {ours.static + ours.stack - peer.arena:+,} | {ours.flash:,} | {ours.flash / peer.flash:.2f} |",
            flush=True,
        )
        for op, count in zip((op for op in program.ops if op.terms), ours.layers, strict=False):
            print(f"    {op.name:24} {op.kind:14} {count:10,} {count / (op.output.size * op.depth):6.2f} a product")
        if not ours.exact:
            raise SystemExit("The C differs from the reference.")


def sweep(seeds):
    deepest = 0
    for seed in seeds:
        graph = graphs.random_graph(seed, length=12) if seed % 2 else kernel_cases.windows(seed)
        executable = plan(graph, torch_tpu.Target.preset("cortex-m4"), objective=("cycles", "memory")[seed % 3 == 0])
        for core in CORES:
            with tempfile.TemporaryDirectory() as folder:
                footprint = write_c(folder, executable)
                ours = emulate(folder, core)
            deepest = max(deepest, ours.stack)
            if not ours.exact or ours.stack > footprint.stack_bytes:
                raise SystemExit(f"Seed {seed} fails on {core}: {ours}")
    print(f"{len(seeds)} programs are bit-exact on {', '.join(CORES)}. The deepest stack is {deepest:,} bytes.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=["int8", "int16", "w4a8"], default=["int8"])
    parser.add_argument("--ports", choices=list(PORTS), default="integer", help="pixels suits only the image models")
    parser.add_argument("--layers", action="store_true", help="also count each layer; the first includes the input")
    parser.add_argument("--random", type=int, metavar="COUNT")
    options = parser.parse_args()
    if options.random:
        return sweep(range(options.random))
    print("| Network | Precision | Budget | Core | Exact | Instructions | ÷ peer | RAM | − plain | Flash | ÷ peer |")
    print("|---" * 11 + "|")
    for name in options.models:
        for precision in options.precisions:
            measure(name, precision, "1 GiB", options)
    if "MobileNet" in options.models and not options.layers:
        measure("MobileNet", "int8", "32 KiB", options)


if __name__ == "__main__":
    main()
