"""Changes program files at random, seals them with a valid checksum, and loads and runs them.

Run as `python -m tests.ir.file_fuzzer FOLDER FIRST_SEED END_SEED TRIALS`, so that a crash ends only that process.
"""

import copy
import faulthandler
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from tests import graphs
from tests.planned import random_executable
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.formats import program_file
from torch_tpu.program import Program, load

NUMBERS = [0, 1, -1, 2, 15, 16, 255, 4096, 2**16, 2**24 - 1, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
ODDITIES = [
    None,
    True,
    "",
    "nan",
    "inf",
    "conv",
    "scan",
    "max",
    "i64",
    "f32",
    "0",
    0.5,
    1e308,
    2**80,
    [],
    {},
    [[]],
    [0] * 9,
]


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(item)


def another_number(rng, number):
    return rng.choice([number + rng.choice([-16, -1, 1, 4, 16]), number * 2, number // 2, rng.choice(NUMBERS)])


def mutate(rng, document, arrays):
    choice = rng.random()
    if choice < 0.55:
        every = list(places(document))
        holder, key = rng.choice(every)
        if type(holder[key]) is int and rng.random() < 0.8:
            holder[key] = another_number(rng, holder[key])
        elif rng.random() < 0.2:
            del holder[key]
        else:
            other, other_key = rng.choice(every)
            holder[key] = copy.deepcopy(rng.choice([rng.choice(ODDITIES), other[other_key]]))
        return
    name = "plan.commands" if choice < 0.85 else rng.choice(sorted(arrays))
    array = arrays[name] = arrays[name].copy()
    if array.size and rng.random() < 0.85:
        at = rng.randrange(array.size)
        number = another_number(rng, int(array.flat[at]) if array.dtype.kind in "iu" else 0)
        array.flat[at] = np.uint64(number % 2**64).astype(np.int64).astype(array.dtype)
    else:
        arrays[name] = rng.choice([array.ravel()[1:], array[None], array.astype(np.int8), np.zeros((), array.dtype)])


def fuzz(folder, seed, trials):
    executable, path, outcomes = random_executable(seed, floats=seed % 4 == 3), folder / "fuzzed.tpu", Counter()
    Program(executable).save(path)
    original, inputs = program_file.unseal(path), graphs.random_inputs(executable.graph, seed)
    for trial in range(trials):
        rng, document, arrays = random.Random(f"{seed} {trial}"), copy.deepcopy(original[0]), dict(original[1])
        if rng.random() < 0.1:
            document["plan"] = {"version": 0}
        with np.errstate(all="ignore"):
            for _ in range(rng.choice([1, 1, 1, 2])):
                mutate(rng, document, arrays)
        path.write_bytes(program_file.seal(document, arrays))
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            program = load(path)
            str(program)
            program(*inputs)
            outcomes["ran"] += 1
        except TpuError:
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}, trial {trial}")
            raise
    return outcomes


if __name__ == "__main__":
    faulthandler.enable()
    first, end, count = map(int, sys.argv[2:])
    total = sum((fuzz(Path(sys.argv[1]), seed, count) for seed in range(first, end)), Counter())
    print(total["ran"], total["refused"])
