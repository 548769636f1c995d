"""What a call costs beyond Dynamo's own, and whether memory grows with calls or with models.

python -m benchmarks.overhead
"""

import argparse
import ctypes
import gc

import psutil
import torch
from torch import nn

import torch_tpu
from benchmarks.timing import cpu_name, interleaved


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).eval()


def cnn():
    layers = (layer for inputs in (3, 64, 64) for layer in (nn.Conv2d(inputs, 64, 3), nn.BatchNorm2d(64), nn.ReLU()))
    return nn.Sequential(*layers).eval()


def in_int8(model, x):
    compiled = torch.compile(model, backend="tpu")
    with torch_tpu.calibrate(compiled):
        compiled(x)
    compiled(x)
    return compiled


def resident_mib():
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)  # what glibc merely keeps for later is not growth
    return psutil.Process().memory_info().rss / 2**20


def call_times(seconds):
    model, x = mlp(), torch.randn(1, 64)
    rivals = {
        'backend="eager"': torch.compile(model, backend="eager"),
        "tpu f32": torch.compile(model, backend="tpu"),
        "tpu int8": in_int8(model, torch.randn(64, 64)),
    }
    print("| Two-layer MLP, µs a call | " + " | ".join(rivals) + " | int8 over eager |\n|---|---|---|---|---|")
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            times = interleaved({name: lambda run=run: run(x) for name, run in rivals.items()}, seconds)
        eager, floating, integer = (1e6 * time for time in times.values())
        print(f"| {mode.__name__} | {eager:.0f} | {floating:.0f} | {integer:.0f} | {integer - eager:+.0f} |")


def growth(what, count, step):
    """Memory is first read after a tenth as many steps again, which fill the caches that have a bound."""
    readings = []
    for steps in (count // 10, count // 2, count - count // 2):
        for _ in range(steps):
            step()
        readings.append(resident_mib())
    before, half_way, after = readings
    print(f"| {count:,} {what} | {before:.1f} | {half_way - before:+.1f} | {after - before:+.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=5.0, help="for each row of times")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{cpu_name()}, {torch.get_num_threads()} threads\n")
    call_times(options.seconds)
    x = torch.randn(1, 3, 8, 8)
    compiled = in_int8(cnn(), x)
    print("\n| Resident MiB | Before | Half-way | After |\n|---|---|---|---|")
    growth("calls", options.calls, lambda: compiled(x))
    growth("models of 0.3 MiB, calibrated, run and dropped", options.models, lambda: in_int8(cnn(), x))


if __name__ == "__main__":
    main()
