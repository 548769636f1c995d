"""How compile time and memory grow with ten times the depth, the pixels and the calibration data.

python -m benchmarks.scaling
"""

import itertools
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

import torch_tpu
from benchmarks.timing import cpu_name

WIDTH, BATCH = 32, 2
CASES = {  # residual blocks, side in pixels, calibration batches
    "base": (10, 64, 10),
    "10× depth": (100, 64, 10),
    "10× pixels": (10, 202, 10),
    "10× data": (10, 64, 100),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        first, second = ((nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH)) for _ in range(2))
        self.branch = nn.Sequential(*first, nn.ReLU(), *second)

    def forward(self, x):
        return torch.relu(x + self.branch(x))


def network(blocks):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10)
    return nn.Sequential(nn.Conv2d(3, WIDTH, 3, padding=1), *(Block() for _ in range(blocks)), *head).eval()


@torch.no_grad()
def seconds(blocks, side, batches):
    """CPU seconds to trace, to observe the other batches and choose ranges, and to build and first run the program."""
    torch.manual_seed(0)
    compiled, marks = torch.compile(network(blocks), backend="tpu", dynamic=False), [time.process_time()]
    with torch_tpu.calibrate(compiled):
        for number in range(batches):
            compiled(x := torch.randn(BATCH, 3, side, side))
            marks += [time.process_time()] * (number == 0)
    marks.append(time.process_time())
    compiled(x)
    marks.append(time.process_time())
    return [end - start for start, end in itertools.pairwise(marks)]


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(case):
    """In a process of its own. A small model goes first, to load the libraries and the kernels."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    seconds(1, 16, 1)
    before = peak_mib()
    times = seconds(*case)
    return [*times, sum(times), peak_mib() - before]


def main():
    print(f"{cpu_name()}, one thread; base: {CASES['base']} blocks, pixels a side and batches\n")
    print("| | First batch, s | Calibration, s | Program, s | Total, s | Peak memory, MiB |\n|---|---|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        base = None
        for name, row in zip(CASES, pool.map(measure, CASES.values()), strict=True):
            ratios = [f" ({value / max(unit, 1e-3):.1f}×)" for value, unit in zip(row, base or row, strict=True)]
            cells = (f"{value:.2f}{ratio if base else ''}" for value, ratio in zip(row, ratios, strict=True))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            base = base or row


if __name__ == "__main__":
    main()
