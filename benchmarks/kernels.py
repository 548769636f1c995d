"""This CPU's peak multiply rate and copy bandwidth, and the share of them that each layer of a program reaches.

    python -m benchmarks.kernels PROGRAM [PROGRAM ...]

Each PROGRAM is a file from `Program.save`. The peak is that of one core on the path's own dot product, with every
operand in the first-level cache. Times are summed over threads, so shares are shares of one core's peak.
"""

import argparse
import collections
import ctypes
import math
import time
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

import torch_tpu
from torch_tpu.device_sim.codegen import isa as paths
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.primitives import dot_pairs, dot_quads
from torch_tpu.device_sim.codegen.values import F32, I32, LANES, vector
from torch_tpu.device_sim.device import Device
from torch_tpu.device_sim.kernels.launch import address_of
from torch_tpu.device_sim.memories import allocate
from torch_tpu.exporters.samples import noise
from torch_tpu.ir.commands import Compute, Repeat
from torch_tpu.ir.ops import Conv
from torch_tpu.ir.tensors import DType

PRODUCTS_IN_A_LANE = {"quads": 4, "pairs": 2, "real": 1}
STEPS, SWEEPS, COPY_BYTES = 64, 4000, 64 * 2**20


def dot_products(k, mode, _source):
    """The cache of kernels does not watch this file, so its text is one of the choices."""
    data, element = k.arguments[0], F32 if mode == "real" else I32
    totals = [[k.variable(0, vector(element)) for _ in range(k.isa.panels)] for _ in range(k.isa.rows)]
    for step in k.range(SWEEPS * STEPS):
        start = data + step % STEPS * 256
        columns = [k.load(start + 64 * panel, vector(element)) for panel in range(k.isa.panels)]
        for index, row in enumerate(totals):
            x = k.load(start + 256 + 4 * index, element).splat()
            for total, column in zip(row, columns, strict=True):
                dot = dot_quads if mode == "quads" else dot_pairs
                total.set(x.multiply_add(column, total) if mode == "real" else dot(k, total, x, column))
    for index, total in enumerate(total for row in totals for total in row):
        k.store(data + 64 * index, total)


def least_seconds(function, runs):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_rate(isa, mode):
    code = kernel(dot_products, isa, mode, Path(__file__).read_text())
    function, data = ctypes.CFUNCTYPE(None, ctypes.c_int64)(code), allocate(256 * (STEPS + 1))
    products = SWEEPS * STEPS * isa.rows * isa.panels * LANES * PRODUCTS_IN_A_LANE[mode]
    return products / least_seconds(lambda: function(address_of(data)), 20)


def copy_bandwidth():
    """From main memory into a buffer that stays in the cache, as weights travel."""
    pieces, target = np.ones(COPY_BYTES, np.uint8).reshape(-1, 2**18), np.empty(2**18, np.uint8)
    return COPY_BYTES / least_seconds(lambda: [np.copyto(target, piece) for piece in pieces], 5)


def mode_of(op, isa):
    if op.inputs[0].dtype.is_float:
        return "real"
    small = isinstance(op, Conv) and op.inputs[0].dtype is DType.U8 and op.weight.dtype.itemsize == 1
    return "quads" if isa.quads and small else "pairs"


def report(path, isa, peaks, bandwidth, threads, runs, top):
    executable = torch_tpu.load(path)._executable
    device, arrays = Device(executable, isa=isa.name), executable.graph.first_inputs(noise(executable.graph, 0))
    whole = least_seconds(lambda: device.run(arrays, threads=threads), runs)
    traces = [device.trace(arrays, threads=threads) for _ in range(runs)]
    seconds = np.min([trace.seconds for trace in traces], 0)
    layers = collections.defaultdict(collections.Counter)
    rounds, loop_end = 1, 0
    for index, command in enumerate(executable.commands):
        if isinstance(command, Repeat):
            rounds, loop_end = command.rounds, index + command.length
            continue
        op, times = executable.ops[command.op], rounds if index <= loop_end else 1
        if isinstance(command, Compute):
            macs = times * math.prod(command.output.shape) * op.depth * bool(op.macs)
            layers[op].update(compute=seconds[index], at_peak=macs / peaks[mode_of(op, isa)])
        else:
            nbytes = times * math.prod(command.target.shape) * command.target.itemsize
            layers[op].update(copy=seconds[index], at_bandwidth=nbytes / bandwidth)
    total = collections.Counter()
    for figures in layers.values():
        total.update(figures)
    ports = min(trace.port_seconds for trace in traces)
    print(f"\n{path.name}: {1e3 * whole:.2f} ms a call; ports {1e3 * ports:.2f} ms\n")
    print("| Layer | Kind | Compute, ms | Of peak | DMA, ms | Of bandwidth |\n|---|---|---|---|---|---|")
    slowest = sorted(layers, key=lambda op: -layers[op]["compute"] - layers[op]["copy"])[:top]
    for name, kind, row in [*((op.name, op.kind, layers[op]) for op in slowest), ("all", "", total)]:
        shares = [
            f"{row[a] / row[b]:.0%}" if row[a] else "" for a, b in (("at_peak", "compute"), ("at_bandwidth", "copy"))
        ]
        print(f"| {name} | {kind} | {1e3 * row['compute']:.3f} | {shares[0]} | {1e3 * row['copy']:.3f} | {shares[1]} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, nargs="*")
    parser.add_argument("--isa", help="the CPU path; by default the fastest")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--top", type=int, help="list only this many of the slowest layers")
    args = parser.parse_args()
    isa = paths.choose(args.isa)
    peaks = {mode: peak_rate(isa, mode) for mode in PRODUCTS_IN_A_LANE if isa.quads or mode != "quads"}
    bandwidth = copy_bandwidth()
    print(f"{llvm.get_host_cpu_name()}, path {isa.name}, threads {args.threads}. One core's peaks:")
    for mode, label in (("quads", "u8 × i8"), ("pairs", "i16 × i16"), ("real", "f32")):
        if mode in peaks:
            print(f"- {label}: {peaks[mode] / 1e9:.1f} G multiply-adds a second")
    print(f"- copying: {bandwidth / 1e9:.1f} GB a second")
    for path in args.programs:
        report(path, isa, peaks, bandwidth, args.threads, args.runs, args.top)


if __name__ == "__main__":
    main()
