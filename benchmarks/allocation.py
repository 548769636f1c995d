"""The allocator on hard packing problems, against largest-first greedy.

    python -m benchmarks.allocation FOLDER

FOLDER holds files named NAME.CAPACITY.csv with the columns id, lower, upper and size, such as the eleven in
`benchmarks/challenging` of github.com/google/minimalloc (Apache-2.0). Each is known to fit its capacity.
"""

import argparse
import csv
import itertools
import time
from pathlib import Path

from torch_tpu.lowering.planning.allocation import Block, allocate, height, largest_first

GOAL_RATIO, GOAL_SECONDS = 1.10, 10


def read_blocks(path: Path) -> list[Block]:
    with path.open(newline="") as file:
        return [Block(int(row["lower"]), int(row["upper"]) - 1, int(row["size"])) for row in csv.DictReader(file)]


def is_valid(blocks: list[Block], offsets: list[int]) -> bool:
    return min(offsets) >= 0 and not any(
        a.first <= b.last and b.first <= a.last and at < bt + b.size and bt < at + a.size
        for (a, at), (b, bt) in itertools.combinations(zip(blocks, offsets, strict=True), 2)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*.*.csv"))
    if not paths:
        parser.error("the folder has no NAME.CAPACITY.csv files")
    print("| Problem | Blocks | Greedy / capacity | Ours / capacity | CPU seconds | Goal |\n|---|---|---|---|---|---|")
    missed = 0
    for path in paths:
        blocks, (name, capacity) = read_blocks(path), path.stem.rsplit(".", 1)
        start = time.process_time()
        offsets = allocate(blocks)
        seconds = time.process_time() - start
        greedy, ours = (height(blocks, packing) / int(capacity) for packing in (largest_first(blocks), offsets))
        met = is_valid(blocks, offsets) and ours <= GOAL_RATIO and seconds < GOAL_SECONDS
        missed += not met
        print(f"| {name} | {len(blocks)} | {greedy:.3f} | {ours:.3f} | {seconds:.1f} | {'met' if met else 'MISSED'} |")
    return int(missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
